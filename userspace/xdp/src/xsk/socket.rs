//! Sets up an AF_XDP socket, its frames and its rings.

use super::ring::Ring;
use crate::mapping::Mapping;
use rustix::net::sockopt;
use rustix::net::xdp::{
    self, SocketAddrXdp, SocketAddrXdpFlags as Flags, XdpUmemReg, XdpUmemRegFlags,
};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub(super) const SEND_FRAMES: u32 = 512;
/// What the kernel keeps free at the start of each frame that it receives into.
const HEADROOM: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct SocketConfig {
    pub zero_copy: bool,
    /// A packet may span several frames. It needs Linux 6.6.
    pub multi_buffer: bool,
    /// 2,048 or 4,096.
    pub frame_len: usize,
    /// A power of two.
    pub receive_frames: u32,
}

impl SocketConfig {
    pub const SMALL: Self =
        Self { zero_copy: false, multi_buffer: false, frame_len: 2048, receive_frames: 512 };

    /// The longest Ethernet frame that fits in one of these frames.
    pub fn room(&self) -> usize {
        self.frame_len - HEADROOM
    }
}

/// A bound socket. Closing one may reset a queue of the NIC, so the supervisor drops it last.
pub struct Socket {
    // First, so that it is closed before the memory that the kernel writes to is unmapped.
    pub(super) descriptor: socket2::Socket,
    pub(crate) config: SocketConfig,
    pub(crate) queue: u32,
    pub(super) fill: Ring<1>,
    pub(super) receive: Ring<2>,
    pub(super) transmit: Ring<2>,
    pub(super) completion: Ring<1>,
    /// Those for receiving, then those for sending.
    pub(super) frames: Mapping,
    /// Packets that have been read.
    pub(super) received: AtomicU64,
}

impl Socket {
    /// The only step that needs CAP_NET_RAW.
    pub fn unbound() -> io::Result<OwnedFd> {
        socket2::Socket::new(libc::AF_XDP.into(), libc::SOCK_RAW.into(), None).map(Into::into)
    }

    pub(crate) fn bind(
        unbound: OwnedFd,
        interface: u32,
        queue: u32,
        config: SocketConfig,
    ) -> io::Result<Arc<Self>> {
        let len = (config.receive_frames + SEND_FRAMES) as usize * config.frame_len;
        let frames = Mapping::zeroed(len)?;
        let memory = XdpUmemReg {
            addr: frames.bytes(0, len).expose_provenance() as u64,
            len: len as u64,
            chunk_size: config.frame_len as u32,
            headroom: 0,
            flags: XdpUmemRegFlags::empty(),
            tx_metadata_len: 0,
        };
        // In zero-copy mode the host's other traffic arrives in these frames too. A receive ring of
        // half the size leaves half of them to the driver even if the worker stalls.
        let (fd, fill_len) = (unbound.as_fd(), config.receive_frames);
        let receive_len = fill_len >> u32::from(config.zero_copy);
        sockopt::set_xdp_umem_reg(fd, memory)?;
        sockopt::set_xdp_umem_fill_ring_size(fd, fill_len)?;
        sockopt::set_xdp_rx_ring_size(fd, receive_len)?;
        sockopt::set_xdp_tx_ring_size(fd, SEND_FRAMES)?;
        sockopt::set_xdp_umem_completion_ring_size(fd, SEND_FRAMES)?;
        let layout = sockopt::xdp_mmap_offsets(fd)?;
        let socket = Self {
            fill: Ring::map(fd, xdp::XDP_UMEM_PGOFF_FILL_RING, layout.fr, fill_len)?,
            receive: Ring::map(fd, xdp::XDP_PGOFF_RX_RING, layout.rx, receive_len)?,
            transmit: Ring::map(fd, xdp::XDP_PGOFF_TX_RING, layout.tx, SEND_FRAMES)?,
            completion: Ring::map(fd, xdp::XDP_UMEM_PGOFF_COMPLETION_RING, layout.cr, SEND_FRAMES)?,
            descriptor: unbound.into(),
            config,
            queue,
            frames,
            received: AtomicU64::new(0),
        };
        // Some drivers need the frames before the bind.
        socket.fill.push(socket.addresses(0..fill_len).map(|address| [address]));
        // With neither flag, the kernel would fall back to copying and give no reason.
        let mut flags = if config.zero_copy { Flags::XDP_ZEROCOPY } else { Flags::XDP_COPY };
        flags.set(Flags::XDP_USE_SG, config.multi_buffer);
        let address = SocketAddrXdp::new(flags | Flags::XDP_USE_NEED_WAKEUP, interface, queue);
        rustix::net::bind(&socket.descriptor, &address)?;
        Ok(Arc::new(socket))
    }

    pub(super) fn addresses(&self, frames: std::ops::Range<u32>) -> impl Iterator<Item = u64> {
        frames.map(|frame| u64::from(frame) * self.config.frame_len as u64)
    }

    /// Packets that the gate steered here and that the kernel had no room for.
    pub(crate) fn overflows(&self) -> u64 {
        let statistics = sockopt::xdp_statistics(&self.descriptor);
        statistics.map_or(0, |counts| counts.rx_dropped + counts.rx_ring_full.unwrap_or(0))
    }

    pub(crate) fn unread(&self) -> u64 {
        self.receive.waiting().into()
    }

    /// At least the number of packets that have reached this socket, read or not.
    pub(crate) fn reached(&self) -> u64 {
        // In this order, since a packet is counted as read before it leaves the ring.
        self.unread() + self.received.load(Relaxed) + self.overflows()
    }
}

impl AsRawFd for Socket {
    fn as_raw_fd(&self) -> RawFd {
        self.descriptor.as_raw_fd()
    }
}
