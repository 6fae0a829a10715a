//! Two endpoints in one process, over loopback.

use futures_util::future::join_all;
use minimalt_runtime::rpc::{Caller, Function, Service};
use minimalt_runtime::{
    Allow, Code, Connection, Dial, Endpoint, Error, Identity, Listener, keyfile,
};
use std::collections::HashSet;
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

fn endpoint(builder: minimalt_runtime::Builder) -> Endpoint {
    builder.bind("127.0.0.1:0".parse().unwrap()).unwrap()
}

fn client() -> Endpoint {
    endpoint(Endpoint::builder())
}

fn server(allow: Allow) -> (Endpoint, Listener, Dial) {
    let server = endpoint(Endpoint::builder().key(keyfile::generate()));
    let (listener, dial) =
        (server.listen("test", allow).unwrap(), Dial::new(server.address().unwrap(), "test"));
    (server, listener, dial)
}

/// The caller's end, then the service's.
async fn pair() -> (Connection, Connection) {
    let (_, listener, dial) = server(Allow::Anyone);
    let ours = client().connect(&Dial { datagrams: true, ..dial }).await.unwrap();
    (ours, listener.datagrams(true).accept().await.unwrap().0)
}

fn random_bytes(len: usize) -> Vec<u8> {
    std::iter::repeat_with(|| fastrand::u8(..)).take(len).collect()
}

async fn refusal(client: &Endpoint, dial: &Dial) -> Code {
    match async { client.connect(dial).await?.receiver.accepted().await.map(drop) }.await {
        Err(Error::Refused(refusal)) => refusal.code,
        other => panic!("{other:?}"),
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn many_streams_at_once_each_get_their_own_bytes() {
    let ((_, listener, dial), client) = (server(Allow::Anyone), client());
    tokio::spawn(async move {
        while let Ok((Connection { mut sender, mut receiver }, _)) = listener.accept().await {
            tokio::spawn(async move {
                tokio::io::copy(&mut receiver, &mut sender).await.and(sender.shutdown().await)
            });
        }
    });
    let echo = async |client: Endpoint, dial: Dial, len: usize| {
        let Connection { mut sender, mut receiver } = client.connect(&dial).await.unwrap();
        let (sent, mut received) = (random_bytes(len), Vec::new());
        let send = async { sender.write_all(&sent).await.and(sender.shutdown().await) };
        tokio::try_join!(send, receiver.read_to_end(&mut received)).unwrap();
        receiver.closed().await.unwrap();
        assert!(received == sent);
    };
    let sizes = (0..500).map(|index| if index % 100 == 0 { 8 << 20 } else { index * 37 });
    let tasks = sizes.map(|len| tokio::spawn(echo(client.clone(), dial.clone(), len)));
    join_all(tasks).await.into_iter().for_each(Result::unwrap);
}

#[tokio::test]
async fn messages_keep_their_bounds_and_datagrams_arrive_beside_them() {
    let ((mut ours, mut theirs), large) = (pair().await, random_bytes(1 << 20));
    ours.sender.send_datagram(3, b"aside").await.unwrap();
    let aside = theirs.receiver.receive().await.unwrap().unwrap();
    assert_eq!((aside.function, aside.is_datagram, &aside.payload[..]), (3, true, &b"aside"[..]));
    for payload in [&large[..], b"", b"x"] {
        let (_, message) =
            tokio::try_join!(theirs.sender.send(9, payload), ours.receiver.receive()).unwrap();
        assert!(message.is_some_and(|message| message.function == 9 && message.payload == payload));
    }
    assert!(matches!(ours.sender.send(0, &vec![0; (1 << 20) + 1]).await, Err(Error::Invalid(_))));
}

#[tokio::test]
async fn first_message_of_any_size_arrives_whole() {
    let ((_, listener, dial), client) = (server(Allow::Anyone), client());
    for sent in [0, 1000, 32_750, 1 << 20].map(random_bytes) {
        let receive = async { listener.accept().await?.0.receiver.receive().await };
        let (_, first) = tokio::try_join!(client.connect_with(&dial, 5, &sent), receive).unwrap();
        assert!(first.unwrap().payload == sent);
    }
}

#[tokio::test]
async fn service_admits_only_its_users_and_both_ends_share_a_session() {
    let (alice, bob) = (keyfile::generate(), keyfile::generate());
    let identity = Identity::of(&alice);
    let (server, listener, dial) = server(Allow::Keys([identity].into()));
    let client = endpoint(Endpoint::builder().user("Alice", alice).user("bob", bob));
    let by = |user: &str| Dial { user: Some(user.into()), ..dial.clone() };
    assert_eq!(refusal(&client, &dial).await, Code::Refused);
    assert_eq!(refusal(&client, &by("bob")).await, Code::Refused);
    assert_eq!(refusal(&client, &by("carol")).await, Code::NotFound);
    assert_eq!(refusal(&client, &Dial::new("web.example.org", "test")).await, Code::NotFound);
    assert_eq!(refusal(&client, &Dial::new("a@b", "test")).await, Code::BadRequest);
    assert!(
        server.listen("TEST", Allow::Anyone).is_err() && client.listen("a", Allow::Anyone).is_err()
    );

    let mut ours = client.connect(&by("aLICE")).await.unwrap();
    let (_theirs, caller) = listener.accept().await.unwrap();
    assert_eq!(caller.get("user"), Some(&identity.to_string()[..]));
    assert_eq!(ours.receiver.accepted().await.unwrap().get("session"), caller.get("session"));
    drop(listener);
    assert_eq!(refusal(&client, &by("alice")).await, Code::Refused);
}

#[tokio::test]
async fn dropped_connection_delivers_its_bytes_and_then_resets_unless_it_had_finished() {
    for finishes in [false, true] {
        let ((mut ours, mut theirs), sent) = (pair().await, random_bytes(300_000));
        let mut received = Vec::new();
        let send = async {
            ours.write_all(&sent).await.unwrap();
            if finishes {
                ours.shutdown().await.unwrap();
            }
            drop(ours);
        };
        let ((), end) = tokio::join!(send, theirs.read_to_end(&mut received));
        assert_eq!(
            end.err().map(|error| error.kind()),
            (!finishes).then_some(ErrorKind::ConnectionReset)
        );
        assert!(received == sent);
    }
}

#[tokio::test]
async fn reset_needs_no_room_and_wakes_a_blocked_writer() {
    let (mut ours, mut theirs) = pair().await;
    let fill = async |connection: &mut Connection| loop {
        if let Err(error) = connection.write_all(&[0; 8192]).await {
            return error.kind();
        }
    };
    let reset = async {
        assert!(tokio::time::timeout(Duration::from_millis(100), fill(&mut theirs)).await.is_err());
        theirs.sender.reset().await.unwrap();
    };
    assert_eq!(tokio::join!(fill(&mut ours), reset).0, ErrorKind::ConnectionReset);
}

#[tokio::test]
async fn close_delivers_what_was_written_and_fails_what_is_left() {
    let ((server, listener, dial), client) = (server(Allow::Anyone), client());
    let (mut idle, _theirs) =
        (client.connect(&dial).await.unwrap(), listener.accept().await.unwrap());
    let (sent, mut received) = (random_bytes(2 << 20), Vec::new());
    let send = async {
        let mut ours = client.connect(&dial).await.unwrap();
        ours.write_all(&sent).await.and(ours.shutdown().await).unwrap();
        drop(ours);
        client.close().await;
    };
    let receive = async { listener.accept().await.unwrap().0.read_to_end(&mut received).await };
    tokio::join!(send, receive).1.unwrap();
    assert!(received == sent && idle.read_u8().await.is_err());
    assert_eq!(refusal(&client, &dial).await, Code::Busy);
    assert!(tokio::join!(listener.accept(), server.close()).0.is_err());
}

#[tokio::test]
async fn peer_hears_at_once_when_a_runtime_shuts_down_and_the_port_is_freed() {
    let (_, listener, dial) = server(Allow::Anyone);
    let program = std::thread::spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            let client = client();
            let mut ours = client.connect(&dial).await.unwrap();
            ours.receiver.accepted().await.unwrap();
            client.local_address()
        })
    });
    let mut theirs = listener.accept().await.unwrap().0;
    assert_eq!(theirs.read_u8().await.unwrap_err().kind(), ErrorKind::ConnectionReset);
    std::net::UdpSocket::bind(program.join().unwrap()).unwrap();
}

#[tokio::test]
async fn typed_calls_need_no_daemon() {
    const DOUBLE: Function<u32, u32> = Function::new(1);
    let (_, listener, dial) = server(Allow::Anyone);
    let service = Arc::new(Service::new().handle(DOUBLE, async |_, number| Ok(2 * number)));
    tokio::spawn(async move { service.serve(&listener).await });
    let (caller, numbers) = (Caller::dial(client(), dial), Vec::from_iter(0..1000));
    let replies =
        join_all(numbers.iter().map(|number| caller.call(DOUBLE, number, Duration::from_secs(60))))
            .await;
    assert!(replies.into_iter().map(Result::unwrap).eq(numbers.iter().map(|number| 2 * number)));
}

#[tokio::test]
async fn close_waits_for_a_first_request_to_find_its_server_and_be_accepted() {
    for (finishes, is_held) in [(true, false), (false, false), (false, true)] {
        let ((_, listener, dial), client) = (server(Allow::Anyone), client());
        let send = async {
            let mut ours = client.connect_with(&dial, 0, b"last words").await.unwrap();
            if finishes {
                ours.shutdown().await.unwrap();
            }
            let _held = is_held.then_some(ours);
            client.close().await;
        };
        let receive = async {
            tokio::time::sleep(Duration::from_millis(100)).await;
            listener.accept().await.unwrap().0.receiver.receive().await.unwrap().unwrap().payload
        };
        let both =
            tokio::time::timeout(Duration::from_secs(20), async { tokio::join!(send, receive) });
        assert_eq!(both.await.unwrap().1, b"last words");
    }
}

#[tokio::test]
async fn closed_endpoint_gives_up_its_port_and_keys_while_it_is_still_held() {
    let (server, _listener, _) = server(Allow::Anyone);
    server.close().await;
    std::net::UdpSocket::bind(server.local_address()).unwrap();
    assert_eq!(server.identity(), None);
    assert_eq!(refusal(&server, &Dial::new("web.example.org", "test")).await, Code::Busy);
}

#[tokio::test]
async fn reset_does_not_wait_for_the_rest_of_a_cancelled_message() {
    let (mut ours, mut theirs) = pair().await;
    let large = vec![0; 1 << 20];
    assert!(
        tokio::time::timeout(Duration::from_millis(50), ours.sender.send(0, &large)).await.is_err()
    );
    tokio::time::timeout(Duration::from_secs(20), ours.sender.reset()).await.unwrap().unwrap();
    assert!(theirs.receiver.receive().await.is_err());
}

#[tokio::test]
async fn setting_out_of_range_is_an_error() {
    for ephemeral_interval in [Duration::ZERO, Duration::MAX] {
        let config = minimalt_runtime::Config { ephemeral_interval, ..Default::default() };
        let built = Endpoint::builder()
            .key(keyfile::generate())
            .config(config)
            .bind("127.0.0.1:0".parse().unwrap());
        assert!(built.is_err_and(|error| error.problem.contains("ephemeral_interval")));
    }
}

#[tokio::test]
async fn request_arrives_although_every_handle_is_dropped_at_once() {
    let ((_, listener, dial), mut received) = (server(Allow::Anyone), Vec::new());
    let mut ours = client().connect(&dial).await.unwrap();
    ours.write_all(b"hi").await.and(ours.shutdown().await).unwrap();
    drop(ours);
    let accepted = tokio::time::timeout(Duration::from_secs(20), listener.accept()).await;
    accepted.unwrap().unwrap().0.read_to_end(&mut received).await.unwrap();
    assert_eq!(received, b"hi");
}

#[tokio::test]
async fn connection_that_is_aborted_before_it_is_sent_does_not_blame_the_server() {
    let (_server, _listener, dial) = server(Allow::Anyone);
    let mut ours = client().connect(&dial).await.unwrap();
    ours.sender.reset().await.unwrap();
    assert!(ours.receiver.receive().await.unwrap_err().to_string().contains("this end aborted"));
}

#[test]
fn endpoint_outside_a_runtime_is_an_error() {
    assert!(Endpoint::client().is_err_and(|error| error.problem.contains("tokio")));
}

#[tokio::test]
async fn polling_endpoints_give_each_tunnel_new_keys_and_sleep_once_idle() {
    let polling = || Endpoint::builder().spin(Duration::MAX);
    let (server, client) = (endpoint(polling().key(keyfile::generate())), endpoint(polling()));
    let listener = server.listen("test", Allow::Anyone).unwrap();
    let dial = Dial { own_tunnel: true, ..Dial::new(server.address().unwrap(), "test") };
    let (mut sessions, mut held) = (HashSet::new(), Vec::new());
    for _ in 0..100 {
        let mut ours = client.connect_with(&dial, 0, b"?").await.unwrap();
        let (theirs, caller) = listener.accept().await.unwrap();
        let session = ours.receiver.accepted().await.unwrap().get("session");
        assert_eq!(session, caller.get("session"));
        assert!(sessions.insert(session.unwrap().to_owned()), "a key share was used twice");
        held.push((ours, theirs));
    }
    // A runtime that has a task ready never parks.
    let parks = || tokio::runtime::Handle::current().metrics().worker_park_count(0);
    let before = parks();
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert!(parks() > before);
}
