//! Writes single frames to a link. Each has another source, so that the receiver can merge none.

use crate::udp_frame;
use nix::sys::socket::{ControlMessage, LinkAddr, MsgFlags, MultiHeaders, bind, sendmmsg};
use socket2::{Domain, Socket, Type};
use std::io::{self, IoSlice};
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

pub const SERVER: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 1);
/// The /16 that forged sources are in. The sender's namespace should have all of it.
pub const CROWD: Ipv4Addr = Ipv4Addr::new(10, 200, 0, 0);
/// Frames in one system call.
const BATCH: usize = 32;
/// Different frames that a flood cycles through.
const POOL: usize = 256 * BATCH;
/// Time lost to the scheduler beyond this is not made up for with a burst.
const MAX_CATCH_UP: Duration = Duration::from_millis(2);

/// A pool of frames for the server, each from a random address and port of the crowd.
pub fn crowd_frames(port: u16, mut payload: impl FnMut() -> Vec<u8>) -> Vec<Vec<u8>> {
    let frame = |_| {
        let source = Ipv4Addr::from_bits(CROWD.to_bits() + fastrand::u32(1..0xffff));
        udp_frame((source, fastrand::u16(1024..)).into(), (SERVER, port).into(), &payload())
    };
    (0..POOL).map(frame).collect()
}

pub struct Generator {
    socket: Socket,
    /// The destination's link address, and then the source's.
    addresses: [[u8; 6]; 2],
}

impl Generator {
    /// Call it in the namespace that has `link`.
    pub fn open(link: &LinkAddr, server: &LinkAddr) -> io::Result<Self> {
        // With no protocol it receives nothing.
        let socket = Socket::new(Domain::PACKET, Type::RAW.nonblocking(), None)?;
        bind(socket.as_raw_fd(), link)?;
        Ok(Self { socket, addresses: [server, link].map(|end| end.addr().unwrap_or_default()) })
    }

    /// Cycles through `frames` for `span`, at up to `rate` a second. Returns how many it offered,
    /// including those that the link had no room for.
    pub fn send(&self, frames: &mut [Vec<u8>], rate: f64, span: Duration) -> u64 {
        frames
            .iter_mut()
            .for_each(|frame| frame[..12].copy_from_slice(self.addresses.as_flattened()));
        let slices = Vec::from_iter(frames.iter().map(|frame| [IoSlice::new(frame)]));
        let mut headers = MultiHeaders::<LinkAddr>::preallocate(BATCH, None);
        let (started, mut offered) = (Instant::now(), 0);
        let (mut due, no_control): (_, [ControlMessage; 0]) = (started, []);
        for batch in slices.chunks(BATCH).cycle().take_while(|_| started.elapsed() < span) {
            let socket = self.socket.as_raw_fd();
            // A refusal ends the call at the frame that was refused.
            let sent =
                sendmmsg(socket, &mut headers, batch, [None; BATCH], no_control, MsgFlags::empty());
            let count = sent.map_or(1, |results| (results.count() + 1).min(batch.len()));
            offered += count as u64;
            due = (due + Duration::from_secs_f64(count as f64 / rate))
                .max(Instant::now() - MAX_CATCH_UP);
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
        }
        offered
    }
}
