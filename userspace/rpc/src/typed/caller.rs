//! The calling end. A task owns the connection, so a call can be dropped at any point.

use super::wire::{self, Outcome};
use super::{CallError, Function, MAX_IN_FLIGHT};
use crate::{Connection, Dial, Error, Message};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::time::{Instant, timeout, timeout_at};

/// The most that a call's header can express.
const LONGEST_DEADLINE: Duration = Duration::from_millis(u32::MAX as u64);
/// How long a connection whose callers have all gone may take to end cleanly.
const LINGER: Duration = Duration::from_secs(10);

/// A daemon's client, or an endpoint.
pub trait Connector: Send + Sync + 'static {
    /// Opens a connection with a message in its first packet.
    fn connect_with(
        &self,
        dial: &Dial,
        function: u16,
        payload: &[u8],
    ) -> impl Future<Output = Result<Connection, Error>> + Send;
}

struct Call {
    function: u16,
    body: Vec<u8>,
    deadline: Instant,
    reply: oneshot::Sender<Outcome>,
}

/// Its clones share one connection, which ends when the last is dropped. It must be made inside a
/// tokio runtime.
#[derive(Clone)]
pub struct Caller {
    queue: mpsc::Sender<Call>,
    room: Arc<Semaphore>,
    _alive: mpsc::Sender<()>,
}

impl Caller {
    /// Connects at the first call, which rides in the first packet. If the connection fails, so do
    /// the calls on it, and the next call makes a new one.
    pub fn dial(client: impl Connector, dial: Dial) -> Self {
        Self::start(|mut queue| async move {
            while let Some(call) = queue.recv().await {
                let sent = Sent::default();
                let Some((function, payload)) = sent.admit(call) else { continue };
                let ended = match client.connect_with(&dial, function, &payload).await {
                    Ok(connection) => exchange_calls(connection, &mut queue, &sent).await,
                    Err(error) => Err(error),
                };
                if let Err(error) = ended {
                    sent.fail(error);
                }
            }
        })
    }

    /// Uses this connection and no other, as is needed once its session ID has been authenticated.
    pub fn over(connection: Connection) -> Self {
        Self::start(|mut queue| async move {
            let sent = Sent::default();
            if let Err(error) = exchange_calls(connection, &mut queue, &sent).await {
                let error = sent.fail(error);
                while let Some(call) = queue.recv().await {
                    let _ = call.reply.send(Err(error.clone()));
                }
            }
        })
    }

    fn start<F>(drive: impl FnOnce(mpsc::Receiver<Call>) -> F) -> Self
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let ((queue, queued), (alive, mut gone)) = (mpsc::channel(MAX_IN_FLIGHT), mpsc::channel(1));
        let driver = drive(queued);
        tokio::spawn(async move {
            tokio::pin!(driver);
            tokio::select! {
                () = &mut driver => {}
                // A service that reads nothing must not keep the task for ever.
                _ = gone.recv() => drop(timeout(LINGER, driver).await),
            }
        });
        Self { queue, room: Arc::new(Semaphore::new(MAX_IN_FLIGHT)), _alive: alive }
    }

    /// The deadline covers everything: waiting for a turn, connecting, and the handler.
    pub async fn call<Request: Serialize, Reply: DeserializeOwned>(
        &self,
        function: Function<Request, Reply>,
        request: &Request,
        within: Duration,
    ) -> Result<Reply, CallError> {
        let deadline = Instant::now() + within.min(LONGEST_DEADLINE);
        let body = wire::body(request).map_err(CallError::BadRequest)?;
        let exchange = async {
            let _turn = self.room.acquire().await.ok()?;
            let (reply, replied) = oneshot::channel();
            self.queue
                .send(Call { function: function.number, body, deadline, reply })
                .await
                .ok()?;
            replied.await.ok()
        };
        let outcome = timeout_at(deadline, exchange).await.map_err(|_| CallError::Deadline)?;
        let stopped = || Error::Reset("the connection's runtime has stopped".into());
        let body = outcome.ok_or_else(|| CallError::Connection(stopped().into()))??;
        serde_json::from_slice(&body).map_err(|error| CallError::BadReply(error.to_string()))
    }
}

/// The calls on one connection that wait for their replies.
#[derive(Default)]
struct Sent(Mutex<Waiting>);

#[derive(Default)]
struct Waiting {
    last_id: u32,
    replies: HashMap<u32, oneshot::Sender<Outcome>>,
}

impl Sent {
    /// The message to send, unless the call has been given up already.
    fn admit(&self, call: Call) -> Option<(u16, Vec<u8>)> {
        let allowed = call.deadline.saturating_duration_since(Instant::now());
        if allowed.is_zero() || call.reply.is_closed() {
            let _ = call.reply.send(Err(CallError::Deadline));
            return None;
        }
        let Waiting { last_id, replies } = &mut *self.0.lock();
        if replies.len() >= 2 * MAX_IN_FLIGHT {
            replies.retain(|_, reply| !reply.is_closed());
        }
        *last_id = last_id.wrapping_add(1);
        while replies.contains_key(last_id) {
            *last_id = last_id.wrapping_add(1);
        }
        replies.insert(*last_id, call.reply);
        Some((call.function, wire::encode_call(*last_id, allowed, &call.body)))
    }

    fn fail(&self, error: Error) -> CallError {
        let error = CallError::Connection(error.into());
        for (_, reply) in self.0.lock().replies.drain() {
            let _ = reply.send(Err(error.clone()));
        }
        error
    }
}

/// Succeeds once no caller is left and the connection has ended cleanly.
async fn exchange_calls(
    Connection { mut sender, mut receiver }: Connection,
    queue: &mut mpsc::Receiver<Call>,
    sent: &Sent,
) -> Result<(), Error> {
    let send = async {
        while let Some(call) = queue.recv().await {
            if let Some((function, payload)) = sent.admit(call) {
                sender.send(function, &payload).await?;
            }
        }
        sender.finish().await
    };
    let receive = async {
        let mut message = Message::default();
        while receiver.receive_into(&mut message).await? {
            let (id, outcome) = wire::parse_reply(&message)?;
            if let Some(reply) = sent.0.lock().replies.remove(&id) {
                let _ = reply.send(outcome);
            }
        }
        Ok::<_, Error>(())
    };
    tokio::pin!(receive);
    let finished = tokio::select! {
        biased;
        ended = &mut receive => ended.map(|()| false)?,
        // If sending failed, the receiver learns why.
        finished = send => receive.await.map(|()| finished.is_ok())?,
    };
    finished.then_some(()).ok_or_else(|| Error::Reset("the service ended the connection".into()))
}
