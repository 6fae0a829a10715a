//! A tunnel's loss recovery, congestion control and path.

mod acks;
mod bbr;
mod congestion;
mod controller;
mod cubic;
mod delivery;
mod ecn;
mod hystart;
mod mtu;
mod pacer;
mod path;
mod recovery;
mod reordering;
mod rtt;
mod timeouts;

pub(crate) use acks::Acks;
pub(crate) use path::TunnelPath;
pub(crate) use recovery::{Outcome, PacketInfo, Recovery, SentFrame, max_backoff};
pub(crate) use rtt::INITIAL_RTT;
pub(crate) use timeouts::TimeoutPacer;
