//! The [`Connection`] that an application holds, and typed calls over it. `minimalt-client` gets
//! one from a daemon, and `minimalt-runtime` from a worker in the same process. Both re-export this.

mod connection;
mod dial;
mod error;
pub mod frame;
mod receiver;
mod reply;
mod sender;
mod source;
pub mod typed;

pub use connection::Connection;
pub use dial::{Dial, MAX_DELAY};
pub use error::Error;
pub use receiver::{Message, Receiver};
pub use reply::{Code, Fields, MAX_LINE, Refusal};
pub use sender::{FrameSink, Sender};
pub use source::FrameSource;
