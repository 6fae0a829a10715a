//! Typed calls by function number, many at once on one connection. `examples/counter.rs` is a whole
//! program, and `docs/applications.md` gives the framing.

mod caller;
mod service;
#[cfg(test)]
mod tests;
mod wire;

pub use caller::{Caller, Connector};
pub use service::{Acceptor, Service};

use std::marker::PhantomData;
use std::sync::Arc;

/// Calls on one connection. More wait their turn, within their deadlines.
pub const MAX_IN_FLIGHT: usize = 256;
/// Connections of one [`Service`]. More wait in the listener's backlog.
pub const MAX_CONNECTIONS: usize = 4096;

/// A function's number, with the types that it takes and gives. Both ends share the constant.
pub struct Function<Request, Reply> {
    number: u16,
    types: PhantomData<fn(Request) -> Reply>,
}

impl<Request, Reply> Function<Request, Reply> {
    pub const fn new(number: u16) -> Self {
        Self { number, types: PhantomData }
    }
}

impl<Request, Reply> Clone for Function<Request, Reply> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<Request, Reply> Copy for Function<Request, Reply> {}

/// A call is never repeated, so its handler has run at most once. The service's own words are
/// displayed in quotes, with control characters escaped.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum CallError {
    /// The handler returned this error, or panicked.
    #[error("the call failed: {0:?}")]
    Failed(String),
    #[error("the service has no function {0}")]
    UnknownFunction(u16),
    /// The request is too large or of another type. No handler ran.
    #[error("the request is not valid: {0:?}")]
    BadRequest(String),
    #[error("the reply is not valid: {0:?}")]
    BadReply(String),
    #[error("the deadline passed; the call may or may not have run")]
    Deadline,
    #[error(transparent)]
    Connection(Arc<crate::Error>),
}
