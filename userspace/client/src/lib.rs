//! What an application links to use a MinimaLT daemon. `docs/api.md` describes the socket itself.
//!
//! ```no_run
//! # async fn example() -> Result<(), minimalt_client::Error> {
//! use minimalt_client::{Client, Dial};
//!
//! let client = Client::from_environment();
//! let mut connection = client.connect_with(&Dial::new("vm", "echo"), 0, b"hello").await?;
//! connection.sender.finish().await?;
//! while let Some(message) = connection.receiver.receive().await? {
//!     println!("{:?}", message.payload);
//! }
//! # Ok(()) }
//! ```

mod client;

pub use client::{Client, Listener};
pub use minimalt_api::{self as api, SYSTEM_SOCKET, user_socket};
pub use minimalt_rpc::{
    Code, Connection, Dial, Error, Fields, MAX_DELAY, MAX_LINE, Message, Receiver, Refusal, Sender,
    frame,
};

/// ```no_run
/// # async fn example() -> Result<(), minimalt_client::rpc::CallError> {
/// use minimalt_client::rpc::{Caller, Function};
/// use minimalt_client::{Client, Dial};
/// use std::time::Duration;
///
/// const ADD: Function<i64, i64> = Function::new(1);
///
/// let counter = Caller::dial(Client::from_environment(), Dial::new("vm", "counter"));
/// let total = counter.call(ADD, &5, Duration::from_secs(2)).await?;
/// # Ok(()) }
/// ```
#[doc(inline)]
pub use minimalt_rpc::typed as rpc;
