//! The `minimalt` program. It is a library only so that fuzz targets can reach its parsers.

mod access;
mod address;
mod admin;
mod cli;
mod commands;
pub mod config;
mod control;
mod descriptors;
mod known;
mod logging;
pub mod request;
mod roles;
mod services;
mod shared;
mod worker;

pub use access::Allow;
pub use address::HostAddress;
pub use cli::Cli;
pub use worker::FrameParser;
