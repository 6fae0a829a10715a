//! MinimaLT inside your program: no daemon, no root. This is a whole server and client.
//!
//! ```
//! use minimalt_runtime::{Allow, Dial, Endpoint, keyfile};
//! use tokio::io::{AsyncReadExt, AsyncWriteExt};
//!
//! #[tokio::main(flavor = "current_thread")]
//! async fn main() -> Result<(), Box<dyn std::error::Error>> {
//!     // A real server keeps its key: `keyfile::read_or_create("host.key")?`.
//!     let server = Endpoint::builder().key(keyfile::generate()).bind("127.0.0.1:0".parse()?)?;
//!     let address = server.address().expect("it has a key"); // KEY@127.0.0.1:PORT
//!     let listener = server.listen("upper", Allow::Anyone)?;
//!     tokio::spawn(async move {
//!         while let Ok((mut connection, _caller)) = listener.accept().await {
//!             tokio::spawn(async move {
//!                 let mut text = String::new();
//!                 connection.read_to_string(&mut text).await?;
//!                 connection.write_all(text.to_uppercase().as_bytes()).await?;
//!                 connection.shutdown().await
//!             });
//!         }
//!     });
//!
//!     let client = Endpoint::client()?;
//!     let mut connection = client.connect(&Dial::new(address, "upper")).await?;
//!     connection.write_all(b"hello").await?;
//!     connection.shutdown().await?;
//!     let mut answer = String::new();
//!     connection.read_to_string(&mut answer).await?;
//!     assert_eq!(answer, "HELLO");
//!     client.close().await;
//!     Ok(())
//! }
//! ```
//!
//! A [`Connection`] is also a pair of halves that carry messages and datagrams, and [`rpc`] makes
//! typed calls over it. [`Builder`] adds users, certified names and XDP. The peer may be a daemon.

mod alarm;
mod driver;
mod endpoint;
pub mod engine;
mod handles;
pub mod keyfile;
mod listener;
mod pipe;
#[doc(hidden)]
pub mod text;

pub use endpoint::{Builder, Endpoint};
pub use handles::Allow;
pub use listener::Listener;
pub use minimalt_directory::{Certificate, Trust};
pub use minimalt_io::SetupError;
pub use minimalt_proto::{Algorithm, Config, Identity, PostQuantum};
#[doc(inline)]
pub use minimalt_rpc::typed as rpc;
pub use minimalt_rpc::{Code, Connection, Dial, Error, Fields, Message, Receiver, Refusal, Sender};
pub use minimalt_sodium::SigningKey;
