//! The `minimalt` program. It is a library only so that its manual pages can be generated.

mod admin;
mod cli;
mod commands;
mod standalone;
mod stress;

pub use cli::Cli;
