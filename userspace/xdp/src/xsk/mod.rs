//! A worker's use of one AF_XDP socket. A frame is always in exactly one place: one of the four
//! rings, the driver, the batch being read, or the list of those free for sending.

#![allow(unsafe_code, reason = "frames are memory that is shared with the kernel")]

mod ring;
mod socket;

pub use socket::Socket;
pub(crate) use socket::SocketConfig;

use socket::SEND_FRAMES;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

const RECEIVE_BATCH: u32 = 128;
/// What one system call sends in copy mode.
const KERNEL_SEND_BATCH: u32 = 32;
/// In a descriptor's second word: the packet continues in the next.
const CONTINUED: u64 = (libc::XDP_PKT_CONTD as u64) << 32;

/// There is only one for each socket.
pub(crate) struct Xsk {
    pub socket: Arc<Socket>,
    /// The parts so far of a packet that spans several frames.
    gathered: Vec<u8>,
    free: Vec<u64>,
    stalled: bool,
}

impl Xsk {
    pub fn new(socket: Arc<Socket>) -> Self {
        let first = socket.config.receive_frames;
        let free = socket.addresses(first..first + SEND_FRAMES).collect();
        Self { socket, gathered: Vec::new(), free, stalled: false }
    }

    /// Passes each packet of one batch to `read`. True if the batch was full.
    pub fn receive(&mut self, mut read: impl FnMut(&mut [u8])) -> bool {
        let Self { socket, gathered, .. } = self;
        let count = socket.receive.take(RECEIVE_BATCH, |[address, info]| {
            // SAFETY: the kernel has handed this frame over, and gets it back only by the fill ring.
            let bytes =
                unsafe { &mut *socket.frames.bytes(address as usize, info as u32 as usize) };
            if info & CONTINUED != 0 || !gathered.is_empty() {
                gathered.extend_from_slice(bytes);
            }
            if info & CONTINUED == 0 {
                socket.received.store(socket.received.load(Relaxed) + 1, Relaxed);
                read(if gathered.is_empty() { bytes } else { gathered });
                gathered.clear();
            }
            socket.fill.push([[address]]);
        });
        if count > 0 && socket.config.zero_copy && socket.fill.needs_wakeup() {
            // It can fail only while the interface is down.
            let _ = socket.descriptor.recv_with_flags(&mut [], libc::MSG_DONTWAIT);
        }
        count == RECEIVE_BATCH
    }

    /// The kernel sent only part of the ring at the last flush, and needs another call for the rest.
    pub fn is_stalled(&self) -> bool {
        self.stalled
    }

    /// Whether it can take this many packets of up to `len` bytes now.
    pub fn has_room_for(&mut self, packets: usize, len: usize) -> bool {
        let frames = len.div_ceil(self.socket.config.frame_len);
        if self.free.len() < packets * frames {
            self.flush();
        }
        (frames == 1 || self.socket.config.multi_buffer) && self.free.len() >= packets * frames
    }

    /// Queues a packet, for which there must be room. The headers are shorter than a frame.
    pub fn send(&mut self, mut headers: &[u8], mut payload: &[u8]) {
        let Self { socket, free, .. } = self;
        // One push, so that the kernel never sees part of a packet.
        socket.transmit.push(std::iter::from_fn(|| {
            let len = (headers.len() + payload.len()).min(socket.config.frame_len);
            let address = (len > 0).then(|| free.pop().expect("there is room"))?;
            // SAFETY: the frame was free, so neither the kernel nor other code uses it.
            let frame = unsafe { &mut *socket.frames.bytes(address as usize, len) };
            let (front, back) = frame.split_at_mut(headers.len());
            front.copy_from_slice(std::mem::take(&mut headers));
            back.copy_from_slice(payload.split_off(..back.len())?);
            Some([address, len as u64 | if payload.is_empty() { 0 } else { CONTINUED }])
        }));
    }

    pub fn flush(&mut self) {
        let Self { socket, free, .. } = self;
        if free.len() == SEND_FRAMES as usize {
            return;
        }
        let calls = match socket.transmit.waiting() {
            waiting if !socket.config.zero_copy => waiting.div_ceil(KERNEL_SEND_BATCH),
            waiting => u32::from(waiting > 0 && socket.transmit.needs_wakeup()),
        };
        let mut may_work_later = true;
        for _ in 0..calls {
            // An empty send only tells the kernel to look at the ring.
            let error = socket.descriptor.send_with_flags(&[], libc::MSG_DONTWAIT).err();
            let code = error.and_then(|error| error.raw_os_error());
            may_work_later =
                matches!(code, None | Some(libc::EAGAIN | libc::EBUSY | libc::ENOBUFS));
        }
        socket.completion.take(SEND_FRAMES, |[address]| free.push(address));
        self.stalled = !socket.config.zero_copy && may_work_later && socket.transmit.waiting() > 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use minimalt_lab::{INTERFACE, Lab, Offloads};

    #[test]
    fn frames_behind_one_that_the_driver_drops_are_not_stranded() {
        let lab = Lab::direct(Offloads::Wire, 1).unwrap();
        let link = lab.server.link_address(INTERFACE).unwrap().ifindex() as u32;
        let bind = || Socket::bind(Socket::unbound()?, link, 0, SocketConfig::SMALL);
        let mut xsk = Xsk::new(lab.server.enter(bind).unwrap());
        lab.client.run(&format!("ip link set {INTERFACE} down")).unwrap();
        for _ in 0..5 {
            assert!(xsk.has_room_for(1, 100));
            xsk.send(&[0; 42], &[0; 58]);
        }
        xsk.flush();
        for _ in 0..10 {
            if xsk.is_stalled() {
                xsk.flush();
            }
        }
        assert_eq!((xsk.free.len(), xsk.is_stalled()), (SEND_FRAMES as usize, false));
    }
}
