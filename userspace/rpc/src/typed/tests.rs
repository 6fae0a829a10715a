use super::*;
use crate::connection::tests::pair;
use crate::{Connection, Fields};
use futures_util::future::join_all;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;
use tokio::sync::{Barrier, Semaphore, mpsc};

const PATIENCE: Duration = Duration::from_secs(60);
const UPPER: Function<String, String> = Function::new(1);
const WAIT: Function<usize, usize> = Function::new(2);

fn upper() -> Service {
    Service::new().handle(UPPER, async |_, text| match text.as_str() {
        "fail" => Err("no\nthanks".into()),
        "panic" => panic!("as the test asks"),
        "huge" => Ok("x".repeat(1 << 20)),
        text => Ok(text.to_uppercase()),
    })
}

fn connect(service: Service) -> Connection {
    let [near, far] = pair(1 << 16);
    tokio::spawn(Arc::new(service).answer(far, Fields::default()));
    near
}

async fn shout(caller: &Caller, text: &str) -> Result<String, String> {
    caller.call(UPPER, &text.into(), PATIENCE).await.map_err(|error| error.to_string())
}

#[tokio::test]
async fn calls_run_at_once_and_each_gets_its_own_reply() {
    // No handler returns until the most that may run are running.
    let all = Arc::new(Barrier::new(MAX_IN_FLIGHT));
    let caller = Caller::over(connect(Service::new().handle(WAIT, move |_, number| {
        let all = all.clone();
        async move {
            all.wait().await;
            Ok(number)
        }
    })));
    let numbers = Vec::from_iter(0..4 * MAX_IN_FLIGHT);
    let replies = join_all(numbers.iter().map(|number| caller.call(WAIT, number, PATIENCE))).await;
    assert_eq!(Vec::from_iter(replies.into_iter().map(Result::unwrap)), numbers);
}

#[tokio::test]
async fn each_failure_is_named_and_spoils_only_its_own_call() {
    let caller = Caller::over(connect(upper()));
    for (text, error) in [
        ("fail", r#"the call failed: "no\nthanks""#),
        ("panic", "the handler panicked"),
        ("huge", "failed: \"a body holds at most 1048568 bytes"),
        (&"x".repeat(1 << 20), "request is not valid: \"a body holds at most"),
    ] {
        assert!(shout(&caller, text).await.unwrap_err().contains(error), "{error}");
    }
    let unknown = caller.call(WAIT, &0, PATIENCE).await;
    assert!(matches!(unknown, Err(CallError::UnknownFunction(2))));
    let mistyped = caller.call(Function::<u8, String>::new(1), &0, PATIENCE).await;
    assert!(matches!(mistyped, Err(CallError::BadRequest(_))));
    let mistyped = caller.call(Function::<&str, u8>::new(1), &"a", PATIENCE).await;
    assert!(matches!(mistyped, Err(CallError::BadReply(_))));
    assert_eq!(caller.call(UPPER, &"a".into(), Duration::MAX).await.unwrap(), "A");
}

#[tokio::test]
async fn deadline_ends_the_call_and_drops_its_handler() {
    let (handlers, mut started) = mpsc::unbounded_channel();
    let caller = Caller::over(connect(upper().handle(WAIT, move |_, _| {
        let (held, dropped) = tokio::sync::oneshot::channel::<()>();
        handlers.send(dropped).unwrap();
        async move {
            let _held = held;
            std::future::pending().await
        }
    })));
    while started.is_empty() {
        let late = caller.call(WAIT, &0, Duration::from_millis(20)).await;
        assert!(matches!(late, Err(CallError::Deadline)));
    }
    let dropped = started.recv().await.unwrap();
    tokio::time::timeout(PATIENCE, dropped).await.unwrap().unwrap_err();
    assert_eq!(shout(&caller, "a").await.unwrap(), "A");
}

#[tokio::test]
async fn service_runs_no_more_than_its_limit_and_answers_all_after_a_half_close() {
    let (gate, running) = (Arc::new(Semaphore::new(0)), Arc::new(AtomicUsize::new(0)));
    let shared = (gate.clone(), running.clone());
    let mut connection = connect(Service::new().handle(WAIT, move |_, _| {
        let (gate, running) = shared.clone();
        async move {
            let count = running.fetch_add(1, SeqCst) + 1;
            drop(gate.acquire().await);
            running.fetch_sub(1, SeqCst);
            Ok(count)
        }
    }));
    let call = wire::encode_call(7, PATIENCE, b"0");
    for _ in 0..2 * MAX_IN_FLIGHT {
        connection.sender.send(2, &call).await.unwrap();
    }
    connection.sender.finish().await.unwrap();
    while running.load(SeqCst) < MAX_IN_FLIGHT {
        tokio::task::yield_now().await;
    }
    tokio::time::sleep(Duration::from_millis(20)).await;
    gate.add_permits(1);
    let mut counts = Vec::<usize>::new();
    while let Some(reply) = connection.receiver.receive().await.unwrap() {
        counts
            .push(serde_json::from_slice(&wire::parse_reply(&reply).unwrap().1.unwrap()).unwrap());
    }
    assert_eq!((counts.len(), counts.iter().max()), (2 * MAX_IN_FLIGHT, Some(&MAX_IN_FLIGHT)));
}

#[tokio::test]
async fn message_that_is_not_rpc_ends_the_connection_and_fails_every_call() {
    let mut connection = connect(upper());
    connection.sender.send(1, b"short").await.unwrap();
    assert!(connection.receiver.receive().await.is_err());

    let [near, mut far] = pair(1 << 16);
    let caller = Caller::over(near);
    far.sender.send(1, b"?").await.unwrap();
    for _ in 0..2 {
        assert!(shout(&caller, "a").await.unwrap_err().contains("not RPC"));
    }
}

#[tokio::test]
async fn dropping_the_last_caller_ends_the_connection_cleanly() {
    let [near, mut far] = pair(1 << 16);
    drop(Caller::over(near));
    assert_eq!(far.receiver.receive().await.unwrap(), None);
}
