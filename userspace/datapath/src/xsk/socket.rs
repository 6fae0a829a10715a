//! Sets up an AF_XDP socket, its frames and its rings.

use super::ring::Ring;
use crate::mapping::Mapping;
use nix::errno::Errno;
use socket2::{SockAddr, SockAddrStorage};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub(super) const SEND_FRAMES: u32 = 512;
/// What the kernel keeps free at the start of each frame that it receives into.
const HEADROOM: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Shape {
    pub zero_copy: bool,
    /// A packet may span several frames. It needs Linux 6.6.
    pub multi_buffer: bool,
    /// 2,048 or 4,096.
    pub frame_len: usize,
    /// A power of two.
    pub receive_frames: u32,
}

impl Shape {
    pub const SMALL: Self =
        Self { zero_copy: false, multi_buffer: false, frame_len: 2048, receive_frames: 512 };

    /// The longest Ethernet frame that one of ours takes.
    pub fn room(&self) -> usize {
        self.frame_len - HEADROOM
    }
}

/// A bound socket. Closing one may reset a queue of the NIC, so a worker never holds it last.
pub struct Socket {
    // It is closed before the memory that the kernel writes to is unmapped.
    pub(super) descriptor: socket2::Socket,
    pub(crate) shape: Shape,
    queue: u32,
    pub(super) fill: Ring<1>,
    pub(super) receive: Ring<2>,
    pub(super) transmit: Ring<2>,
    pub(super) completion: Ring<1>,
    /// Those for receiving, then those for sending.
    pub(super) frames: Mapping,
    /// Packets that have been read.
    pub(super) received: AtomicU64,
}

fn set_option<T>(socket: &impl AsRawFd, name: libc::c_int, value: &T) -> io::Result<()> {
    let (value, len) = (std::ptr::from_ref(value).cast(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the kernel reads `len` bytes of the value.
    Errno::result(unsafe {
        libc::setsockopt(socket.as_raw_fd(), libc::SOL_XDP, name, value, len)
    })?;
    Ok(())
}

fn get_option<const WORDS: usize>(
    socket: &impl AsRawFd,
    name: libc::c_int,
) -> io::Result<[u64; WORDS]> {
    let (mut words, mut len) = ([0u64; WORDS], 8 * WORDS as libc::socklen_t);
    let value = words.as_mut_ptr().cast();
    // SAFETY: the kernel writes at most `len` bytes, and any bytes are a value.
    Errno::result(unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_XDP, name, value, &raw mut len)
    })?;
    Ok(words)
}

fn address(interface: u32, queue: u32, shape: Shape) -> SockAddr {
    // Left to choose, the kernel would fall back to copying without a reason.
    let mode = if shape.zero_copy { libc::XDP_ZEROCOPY } else { libc::XDP_COPY };
    let multi_buffer = if shape.multi_buffer { libc::XDP_USE_SG } else { 0 };
    let address = libc::sockaddr_xdp {
        sxdp_family: libc::AF_XDP as u16,
        sxdp_flags: mode | multi_buffer | libc::XDP_USE_NEED_WAKEUP,
        sxdp_ifindex: interface,
        sxdp_queue_id: queue,
        sxdp_shared_umem_fd: 0,
    };
    let mut storage = SockAddrStorage::zeroed();
    // SAFETY: the storage holds any socket address, and the length is that of this one.
    unsafe {
        *storage.view_as() = address;
        SockAddr::new(storage, size_of_val(&address) as libc::socklen_t)
    }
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
        shape: Shape,
    ) -> io::Result<Arc<Self>> {
        let len = (shape.receive_frames + SEND_FRAMES) as usize * shape.frame_len;
        let frames = Mapping::zeroed(len)?;
        let memory = libc::xdp_umem_reg {
            addr: frames.bytes(0, len).expose_provenance() as u64,
            len: len as u64,
            chunk_size: shape.frame_len as u32,
            headroom: 0,
            flags: 0,
            tx_metadata_len: 0,
        };
        set_option(&unbound, libc::XDP_UMEM_REG, &memory)?;
        // In zero-copy mode the host's other traffic arrives in these frames too. Half of them
        // stay with the driver even if the worker stalls.
        let receive_len = shape.receive_frames >> u32::from(shape.zero_copy);
        for (ring, len) in [
            (libc::XDP_UMEM_FILL_RING, shape.receive_frames),
            (libc::XDP_RX_RING, receive_len),
            (libc::XDP_TX_RING, SEND_FRAMES),
            (libc::XDP_UMEM_COMPLETION_RING, SEND_FRAMES),
        ] {
            set_option(&unbound, ring, &len)?;
        }
        let offsets = get_option::<16>(&unbound, libc::XDP_MMAP_OFFSETS)?;
        let [receive, transmit, fill, completion] = std::array::from_fn(|ring| {
            let [producer, consumer, desc, flags] = offsets.as_chunks().0[ring];
            libc::xdp_ring_offset { producer, consumer, desc, flags }
        });
        let fd = unbound.as_fd();
        let [fill_at, completion_at] =
            [libc::XDP_UMEM_PGOFF_FILL_RING, libc::XDP_UMEM_PGOFF_COMPLETION_RING]
                .map(u64::cast_signed);
        let socket = Self {
            fill: Ring::map(fd, fill_at, fill, shape.receive_frames)?,
            receive: Ring::map(fd, libc::XDP_PGOFF_RX_RING, receive, receive_len)?,
            transmit: Ring::map(fd, libc::XDP_PGOFF_TX_RING, transmit, SEND_FRAMES)?,
            completion: Ring::map(fd, completion_at, completion, SEND_FRAMES)?,
            descriptor: unbound.into(),
            shape,
            queue,
            frames,
            received: AtomicU64::new(0),
        };
        // Some drivers need the frames before the bind.
        socket.fill.push(socket.addresses(0..shape.receive_frames).map(|address| [address]));
        socket.descriptor.bind(&address(interface, queue, shape))?;
        Ok(Arc::new(socket))
    }

    pub(super) fn addresses(&self, frames: std::ops::Range<u32>) -> impl Iterator<Item = u64> {
        frames.map(|frame| u64::from(frame) * self.shape.frame_len as u64)
    }

    pub(crate) fn queue(&self) -> u32 {
        self.queue
    }

    /// Packets that the gate steered here and that the kernel had no room for.
    pub(crate) fn overflows(&self) -> u64 {
        let statistics = get_option::<6>(self, libc::XDP_STATISTICS);
        statistics.map_or(0, |[dropped, _, _, ring_full, ..]| dropped + ring_full)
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
