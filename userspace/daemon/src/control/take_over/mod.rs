//! Replaces a running daemon with another, from the moment that traffic stops.

mod giving;
mod snapshot;
mod taking;

pub(super) use giving::hand_over;
pub(super) use snapshot::Restored;
pub(crate) use taking::Predecessor;
