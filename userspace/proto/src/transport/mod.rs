//! A tunnel's loss recovery, congestion control and path.

mod acks;
mod congestion;
mod cubic;
mod mtu;
mod pacer;
mod path;
mod recovery;
mod rtt;

pub(crate) use acks::Acks;
pub(crate) use path::TunnelPath;
pub(crate) use recovery::{Outcome, PacketInfo, Recovery, SentFrame, max_backoff};
pub(crate) use rtt::INITIAL_RTT;
