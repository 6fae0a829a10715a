//! One AF_XDP socket with its own frames. A frame is always in exactly one place: the free list,
//! one of the four rings, the batch being read, or the batch being written.

use crate::program::flatten;
use nix::errno::Errno;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use xdp::nic::NicIndex;
use xdp::slab::{HeapSlab, Slab};
use xdp::socket::{SocketError, XdpSocket, XdpSocketBuilder};
use xdp::umem::{FrameSize, UmemCfgBuilder};
use xdp::{
    CompletionRing, Packet, RingConfigBuilder, RxRing, Umem, WakableFillRing, WakableTxRing,
};

const RECEIVE_BATCH: usize = 128;
const SEND_FRAMES: usize = 512;
/// What one system call sends in copy mode.
const KERNEL_SEND_BATCH: usize = 32;

pub struct Xsk {
    // The socket is dropped before the memory that the kernel writes to.
    socket: XdpSocket,
    fill: WakableFillRing,
    receive: RxRing,
    transmit: WakableTxRing,
    completion: CompletionRing,
    arrived: HeapSlab,
    outgoing: HeapSlab,
    /// The frame that [`Self::reserve`] last handed out.
    building: Option<Packet>,
    /// Frames taken for sending and not yet back.
    sending: usize,
    stalled: bool,
    zero_copy: bool,
    umem: Umem,
}

// SAFETY: the raw pointers all lead into mappings that this value owns, so they move with it.
unsafe impl Send for Xsk {}

impl Xsk {
    pub(crate) fn bind(
        interface: u32,
        queue: u32,
        receive_frames: u32,
        zero_copy: bool,
    ) -> io::Result<Self> {
        let umem = UmemCfgBuilder {
            frame_size: FrameSize::TwoK,
            frame_count: receive_frames + SEND_FRAMES as u32,
            ..UmemCfgBuilder::default()
        };
        let mut umem = Umem::map(umem.build().map_err(flatten)?)?;
        let sizes = RingConfigBuilder {
            rx_count: receive_frames,
            fill_count: receive_frames,
            tx_count: SEND_FRAMES as u32,
            completion_count: SEND_FRAMES as u32,
        };
        let mut builder = XdpSocketBuilder::new().map_err(cause)?;
        let (mut rings, mut flags) =
            builder.build_wakable_rings(&umem, sizes.build().map_err(flatten)?).map_err(cause)?;
        // Left to choose, the kernel would not say which mode it took.
        if zero_copy {
            flags.force_zerocopy()
        } else {
            flags.force_copy()
        }
        // SAFETY: the frames go to the ring of the socket that their UMEM is registered with.
        // Some drivers need them there before the bind.
        unsafe { rings.fill_ring.enqueue(&mut umem, receive_frames as usize, false) }?;
        Ok(Self {
            socket: builder.bind(NicIndex(interface), queue, flags).map_err(cause)?,
            fill: rings.fill_ring,
            receive: rings.rx_ring.expect("its size is not zero"),
            transmit: rings.tx_ring.expect("its size is not zero"),
            completion: rings.completion_ring,
            arrived: HeapSlab::with_capacity(RECEIVE_BATCH),
            outgoing: HeapSlab::with_capacity(SEND_FRAMES),
            building: None,
            sending: 0,
            stalled: false,
            zero_copy,
            umem,
        })
    }

    /// Lends each frame of one batch to `read`. True if the batch was full.
    pub(crate) fn receive(&mut self, mut read: impl FnMut(&mut [u8])) -> bool {
        // SAFETY: the packets point into our UMEM, and are freed below.
        let mut take = || unsafe { self.receive.recv(&self.umem, &mut self.arrived) };
        // The first call may stop at a position cached earlier; the second looks again.
        let count = take() + take();
        while let Some(mut frame) = self.arrived.pop_back() {
            read(&mut frame);
            self.umem.free_packet(frame);
        }
        // SAFETY: as in bind. The wake-up can fail only while the interface is down.
        let _ = unsafe { self.fill.enqueue(&mut self.umem, count, self.zero_copy) };
        count >= RECEIVE_BATCH
    }

    /// The kernel stopped short at the last flush, and sends the rest only if it is told again.
    pub(crate) fn is_stalled(&self) -> bool {
        self.stalled
    }

    pub(crate) fn has_room_for(&self, frames: usize) -> bool {
        !self.stalled && self.sending + frames <= SEND_FRAMES
    }

    /// False if every frame for sending is with the kernel.
    pub(crate) fn reserve(&mut self, len: usize) -> bool {
        if self.sending == SEND_FRAMES {
            self.flush();
        }
        // SAFETY: the packet points into our UMEM, and is dropped before it.
        self.building =
            (self.sending < SEND_FRAMES).then(|| unsafe { self.umem.alloc() }).flatten();
        let Some(frame) = &mut self.building else { return false };
        frame.adjust_tail(len as i32).expect("a frame holds the largest packet");
        true
    }

    pub(crate) fn reserved(&mut self) -> &mut [u8] {
        self.building.as_mut().expect("a frame was reserved")
    }

    /// Queues the first `len` bytes of the reserved frame, if `finish` accepts them.
    pub(crate) fn commit(&mut self, len: usize, finish: impl FnOnce(&mut [u8]) -> bool) {
        let mut frame = self.building.take().expect("a frame was reserved");
        frame.adjust_tail(len as i32 - frame.len() as i32).expect("it only shrinks");
        if finish(&mut frame) {
            self.sending += 1;
            self.outgoing.push_front(frame);
        } else {
            self.umem.free_packet(frame);
        }
    }

    pub(crate) fn flush(&mut self) {
        if self.sending == 0 {
            return;
        }
        // SAFETY: the packets are from our UMEM. The ring has room for every sending frame.
        let _ = unsafe { self.transmit.send(&mut self.outgoing, false) };
        let calls = if self.zero_copy { 1 } else { self.sending.div_ceil(KERNEL_SEND_BATCH) };
        for _ in 0..calls {
            // SAFETY: an empty send, which only tells the kernel to look at the ring. If it fails,
            // the frames wait for the next flush.
            let result =
                unsafe { libc::send(self.as_raw_fd(), std::ptr::null(), 0, libc::MSG_DONTWAIT) };
            self.stalled =
                matches!(Errno::result(result), Err(Errno::EAGAIN | Errno::EBUSY | Errno::ENOBUFS));
        }
        self.sending -= self.completion.dequeue(&mut self.umem, self.sending);
        self.stalled &= self.sending > 0;
    }

    /// Frames that the gate steered here and that the kernel had no room for.
    pub(crate) fn overflows(&self) -> u64 {
        self.socket.statistics().map_or(0, |stats| stats.rx_dropped + stats.rx_ring_full)
    }
}

impl AsRawFd for Xsk {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.raw_fd()
    }
}

fn cause(error: SocketError) -> io::Error {
    match error {
        SocketError::SocketCreation(inner)
        | SocketError::Bind(inner)
        | SocketError::SetSockOpt { inner, .. }
        | SocketError::GetSockOpt { inner, .. }
        | SocketError::RingMap { inner, .. } => inner,
    }
}

#[cfg(test)]
mod tests {
    use crate::{AttachMode, Program, Secrets, Settings, Steering};
    use minimalt_lab::*;
    use minimalt_proto::wire::header::{Kind, KnockKey, Role, TunnelId};

    #[test]
    fn frames_behind_one_that_the_driver_drops_are_not_stranded() {
        let lab = Lab::direct(Offloads::Wire, 1).unwrap();
        let link = lab.server.link_address(INTERFACE).unwrap().ifindex() as u32;
        let mut socket = lab.server.enter(|| super::Xsk::bind(link, 0, 512, false)).unwrap();
        lab.client.run(&format!("ip link set {INTERFACE} down")).unwrap();
        for _ in 0..5 {
            assert!(socket.reserve(100));
            socket.commit(100, |_| true);
        }
        socket.flush();
        for _ in 0..10 {
            if socket.is_stalled() {
                socket.flush();
            }
        }
        assert_eq!((socket.sending, socket.is_stalled()), (0, false));
    }

    #[test]
    fn short_batch_means_that_the_ring_is_empty() {
        let (lab, mut program) =
            (Lab::direct(Offloads::Wire, 1).unwrap(), Program::load(1, 1).unwrap());
        let link = lab.server.link_address(INTERFACE).unwrap().ifindex() as u32;
        let bind = || {
            program
                .attach(link, AttachMode::Native)
                .and_then(|()| program.bind_socket(link, 0, 512, false))
        };
        let mut socket = lab.server.enter(bind).unwrap();
        let settings =
            Settings { port: PORT, addresses: vec![SERVER.into()], ..Settings::new(false, 1, 1) };
        let (secrets, id, peer) =
            (Secrets::random(KnockKey([0; 16])), TunnelId::from_bits(1), (CLIENT, 9).into());
        let steering = std::sync::Arc::new(Steering::new(settings, secrets, secrets));
        steering.set_program(Some(program)).unwrap();
        assert!(steering.table(0).unwrap().claim(id.at(Role::Server), peer));

        let (inject, mut sent, mut received) = (lab.injector().unwrap(), 0, 0);
        let mut frame =
            udp_frame(peer, (SERVER, PORT).into(), &shaped_packet(Kind::ToServer, id, 64));
        for (arrivals, more) in [(158, true), (20, false)] {
            sent += (0..arrivals).filter(|_| inject(&mut frame)).count() as u64;
            wait_for("the gate", || steering.stats()[0][crate::Counter::Steered] == sent).unwrap();
            assert_eq!(socket.receive(|_| received += 1), more);
        }
        assert_eq!(received, 178);
    }
}
