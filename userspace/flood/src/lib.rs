//! Hostile packets, and a generator for a link in a namespace of the caller's own. The generator's
//! frames are for one private address, and come from one private prefix.

mod generator;
mod packets;

pub use generator::{CROWD, Generator, SERVER, crowd_frames};
pub use packets::{first_packet, random_key, shaped_packet, udp_frame};
