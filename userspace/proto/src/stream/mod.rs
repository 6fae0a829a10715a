//! One direction of a connection: buffering, ordering and flow control.

mod buffer;
mod datagrams;
mod reader;
mod receive;
mod send;

pub(crate) use datagrams::Datagrams;
pub use reader::Framing;
pub(crate) use reader::RpcReader;
pub(crate) use receive::RecvStream;
pub(crate) use send::{Segment, SendStream};
