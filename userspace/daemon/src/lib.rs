//! The daemon: the Unix socket API as an application of the runtime, with its policy and its
//! control plane.

mod async_socket;
mod authorization;
mod caller;
pub mod config;
mod control;
mod descriptors;
mod helper;
mod listeners;
pub mod logging;
mod offers;
mod privileges;
mod process;
pub mod proxy;
mod router;
mod server;
mod service;
mod session;
mod shared;
mod targets;
mod tasks;

pub use control::Daemon;
pub use helper::run_helper;
pub use process::{SocketFile, raise_descriptor_limit};
pub use router::check_router;
pub use service::{run, start_private};

/// With this in its environment, a successor writes its log where the old daemon does.
pub const SAME_LOG_VARIABLE: &str = "MINIMALT_SAME_LOG";
