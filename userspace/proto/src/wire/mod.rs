//! Byte layouts and the key schedule: all that a second implementation must match.

pub mod address;
pub mod boxing;
pub mod codec;
pub mod frame;
pub mod header;
pub mod prefix;
pub mod probe;
pub mod puzzle;
pub mod record;
pub mod rpc;
pub mod schedule;
mod solution;
pub mod token;

/// Bytes that do not follow the specification.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Malformed;
