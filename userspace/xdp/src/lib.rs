//! Puts the gate in XDP on a datapath's interfaces, and gives its workers AF_XDP carriers.
//!
//! # The helper process
//!
//! The gate is attached by a helper process, so that the program can drop its privileges and still
//! follow changes of its interfaces. [`open`] starts it by running the same executable as
//! `minimalt xdp-helper -- INTERFACE...`. So `main` must look for that first, before it starts a
//! thread or reads standard input:
//!
//! ```no_run
//! use minimalt_xdp::{HELPER_COMMAND, Options, serve_helper};
//!
//! fn main() -> Result<(), Box<dyn std::error::Error>> {
//!     let arguments: Vec<String> = std::env::args().collect();
//!     if let [_, command, _, interfaces @ ..] = &arguments[..]
//!         && command == HELPER_COMMAND
//!     {
//!         return Ok(serve_helper(interfaces, |_| Ok(()))?);
//!     }
//!     let io = minimalt_io::Options::new("[::]:7400".parse()?, &Default::default(), None);
//!     let options = Options { interfaces: vec!["eth0".into()], ..Options::default() };
//!     let (datapath, xdp) = minimalt_xdp::open(&io, &options)?;
//!     // Drop privileges here, and give `datapath` to the runtime.
//!     xdp.supervise()?;
//!     Ok(())
//! }
//! ```

mod attach;
mod carrier;
mod error;
mod mapping;
mod nic;
mod options;
mod program;
pub mod router;
mod setup;
mod supervisor;
mod syscalls;
mod xsk;

pub use attach::{HELPER_COMMAND, is_dispatcher, serve_helper};
pub use nic::{Device, Feature, Link, enable_gro};
pub use options::{AttachMode, Options, Preference, PuzzleSender, SendMode, Sharing};
pub use program::{DeviceSettings, Program, TestRun, XdpAction};
pub use setup::{XdpHandle, open, prepare, worker_count};
pub use supervisor::{Attachments, DeviceName, InterfaceReport, Losses, Report, XdpInfo};
pub use xsk::Socket;
