//! The answering end: a handler for each function number, and a task for each call.

use super::wire::{self, Outcome};
use super::{CallError, Function, MAX_CONNECTIONS, MAX_IN_FLIGHT};
use crate::{Connection, Error, Fields};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::collections::HashMap;
use std::ops::Deref;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinSet;
use tokio::time::timeout;

type Handler = Box<dyn Fn(Arc<Fields>, &[u8]) -> BoxFuture<'static, Outcome> + Send + Sync>;

/// A listener, of a daemon's client or of an endpoint.
pub trait Acceptor {
    /// An error means that no more will come.
    fn next_caller(&self) -> impl Future<Output = Result<(Connection, Fields), Error>> + Send;
}

impl<T: Deref<Target: Acceptor>> Acceptor for T {
    fn next_caller(&self) -> impl Future<Output = Result<(Connection, Fields), Error>> + Send {
        T::Target::next_caller(self)
    }
}

#[derive(Default)]
pub struct Service {
    handlers: HashMap<u16, Handler>,
}

impl Service {
    pub fn new() -> Self {
        Self::default()
    }

    /// The handler gets the caller's `user`, `session` and `peer`, and the request. Its error goes
    /// to the caller. It is dropped when the call's deadline passes or its connection fails.
    ///
    /// # Panics
    /// If the function's number already has a handler.
    pub fn handle<Request, Reply, Work>(
        mut self,
        function: Function<Request, Reply>,
        handler: impl Fn(Arc<Fields>, Request) -> Work + Send + Sync + 'static,
    ) -> Self
    where
        Request: DeserializeOwned,
        Reply: Serialize,
        Work: Future<Output = Result<Reply, String>> + Send + 'static,
    {
        let untyped = move |caller, body: &[u8]| {
            let work = serde_json::from_slice(body).map(|request| handler(caller, request));
            let outcome = async move {
                let work = work.map_err(|error| CallError::BadRequest(error.to_string()))?;
                work.await.and_then(|reply| wire::body(&reply)).map_err(CallError::Failed)
            };
            outcome.boxed()
        };
        let taken = self.handlers.insert(function.number, Box::new(untyped)).is_some();
        assert!(!taken, "function {} has two handlers", function.number);
        self
    }

    /// Answers every caller, until the listener fails. Returns its error.
    pub async fn serve(self: Arc<Self>, listener: &impl Acceptor) -> Error {
        let mut connections = JoinSet::new();
        loop {
            while connections.try_join_next().is_some() {}
            if connections.len() >= MAX_CONNECTIONS {
                connections.join_next().await;
            }
            match listener.next_caller().await {
                Ok((connection, caller)) => {
                    connections.spawn(self.clone().answer(connection, caller))
                }
                Err(error) => return error,
            };
        }
    }

    /// Answers the calls on one connection, in the order that they finish.
    pub async fn answer(
        self: Arc<Self>,
        Connection { mut sender, mut receiver }: Connection,
        caller: Fields,
    ) -> Result<(), Error> {
        let (caller, room) = (Arc::new(caller), Arc::new(Semaphore::new(MAX_IN_FLIGHT)));
        // A call keeps its turn until its reply is written, which bounds this queue too.
        let ((replies, mut ready), mut running) = (mpsc::unbounded_channel(), JoinSet::new());
        let receive = async {
            while let Ok(turn) = room.clone().acquire_owned().await
                && let Some(message) = receiver.receive().await?
            {
                let (function, (id, allowed, body)) =
                    (message.function, wire::parse_call(message)?);
                let (service, caller, replies) = (self.clone(), caller.clone(), replies.clone());
                while running.try_join_next().is_some() {}
                running.spawn(async move {
                    let outcome = service.run(caller, function, &body, allowed).await;
                    let _ = replies.send((function, wire::encode_reply(id, outcome), turn));
                });
            }
            // This side ends once the last handler has let go of the queue too.
            drop(replies);
            receiver.closed().await
        };
        let send = async {
            while let Some((function, reply, _turn)) = ready.recv().await {
                sender.send(function, &reply).await?;
            }
            sender.finish().await
        };
        tokio::try_join!(receive, send).map(drop)
    }

    async fn run(
        &self,
        caller: Arc<Fields>,
        function: u16,
        body: &[u8],
        allowed: Duration,
    ) -> Outcome {
        let handler = self.handlers.get(&function).ok_or(CallError::UnknownFunction(function))?;
        let work = AssertUnwindSafe(async { handler(caller, body).await }).catch_unwind();
        let finished = timeout(allowed, work).await.map_err(|_| CallError::Deadline)?;
        finished.map_err(|_| CallError::Failed("the handler panicked".into()))?
    }
}
