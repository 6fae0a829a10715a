//! The kernel UDP socket, batched by GSO and GRO.

use crate::icmp::ClosedPorts;
use foldhash::HashSet;
use minimalt_proto::Path;
use minimalt_proto::limits::{MAX_JUMBO_PACKET, MAX_PACKET};
use nix::sys::socket::{setsockopt, sockopt};
use quinn_udp::{RecvMeta, Transmit, UdpSocketState};
use socket2::{Domain, Socket, Type};
use std::io::{self, IoSliceMut};
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};

const SOCKET_BUFFER: usize = 8 << 20;
const RECEIVE_BUFFERS: usize = 16;
/// The longest that GRO merges to.
const RECEIVE_BUFFER_LEN: usize = 65_536;
/// Under the limit of one IP packet, whichever the family.
const MAX_BATCH_BYTES: usize = 65_000;
const MAX_UNSEGMENTED_PEERS: usize = 4096;

/// Up to here, GSO saves less than the way through the kernel's stack costs.
const SHORT_BATCH_BYTES: usize = 2 * MAX_PACKET;

/// Packets for one path, all of one length but for a shorter last one.
#[derive(Clone, Copy)]
pub(crate) struct Batch {
    pub path: Path,
    pub segment: usize,
    len: usize,
}

impl Batch {
    pub fn packets(&self) -> usize {
        self.len.div_ceil(self.segment)
    }

    /// GSO would not pay.
    pub fn is_short(&self) -> bool {
        self.len <= SHORT_BATCH_BYTES
    }
}

/// A packet that cannot join the batch, and lies behind it.
pub(crate) struct Misfit {
    path: Path,
    bytes: Range<usize>,
}

pub(crate) struct Udp {
    socket: Socket,
    state: UdpSocketState,
    address: SocketAddr,
    incoming: Box<[u8]>,
    outgoing: Box<[u8]>,
    batch: Option<Batch>,
    /// Kept here, since quinn-udp gives GSO up on any EINVAL, such as that for a lost address.
    max_segments: usize,
    /// Peers to whom GSO fails, as it does through IPsec.
    unsegmented: HashSet<IpAddr>,
    /// It has sent since its queue was last seen empty.
    may_have_queued: bool,
    closed_ports: ClosedPorts,
    pub send_errors: u64,
    /// Those of the errors that were the firewall's.
    pub send_refused: u64,
}

pub(crate) fn bind_socket(address: SocketAddr, shared: bool) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_port(shared)?;
    socket.bind(&address.into())?;
    Ok(socket)
}

pub(crate) fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}

impl Udp {
    pub fn new(socket: Socket) -> io::Result<Self> {
        // Without privilege the system's maximum applies.
        if setsockopt(&socket, sockopt::RcvBufForce, &SOCKET_BUFFER).is_err() {
            socket.set_recv_buffer_size(SOCKET_BUFFER)?;
        }
        if setsockopt(&socket, sockopt::SndBufForce, &SOCKET_BUFFER).is_err() {
            socket.set_send_buffer_size(SOCKET_BUFFER)?;
        }
        let state = UdpSocketState::new((&socket).into())?;
        Ok(Self {
            max_segments: state.max_gso_segments(),
            unsegmented: HashSet::default(),
            closed_ports: ClosedPorts::new(&socket),
            state,
            address: socket.local_addr()?.as_socket().expect("it is an IP socket"),
            socket,
            incoming: vec![0; RECEIVE_BUFFERS * RECEIVE_BUFFER_LEN].into(),
            outgoing: vec![0; MAX_BATCH_BYTES + MAX_JUMBO_PACKET].into(),
            batch: None,
            may_have_queued: false,
            send_errors: 0,
            send_refused: 0,
        })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn take_closed_ports(&mut self) -> HashSet<SocketAddr> {
        self.closed_ports.take(&self.socket)
    }

    pub fn set_merging(&self, is_on: bool) {
        // It fails only on a kernel that never merges.
        let _ = setsockopt(&self.socket, sockopt::UdpGroSegment, &is_on);
    }

    /// Lends each packet of one batch to `read`. True if there may be more.
    pub fn receive(&mut self, mut read: impl FnMut(Path, &mut [u8])) -> bool {
        let mut chunks = self.incoming.chunks_exact_mut(RECEIVE_BUFFER_LEN);
        let mut buffers: [_; RECEIVE_BUFFERS] =
            std::array::from_fn(|_| IoSliceMut::new(chunks.next().expect("one for each")));
        let mut metas = [RecvMeta::default(); RECEIVE_BUFFERS];
        let count = match self.state.recv((&self.socket).into(), &mut buffers, &mut metas) {
            Ok(count) => count,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return false,
            Err(_) => {
                self.closed_ports.read(&self.socket);
                return true;
            }
        };
        for (buffer, meta) in buffers.iter_mut().zip(&metas[..count]) {
            let local = meta.dst_ip.unwrap_or(self.address.ip()).to_canonical();
            let path = Path { local, remote: canonical(meta.addr) };
            // No answer could be sent from a group's address, or across families.
            if local.is_multicast() || local.is_ipv6() != path.remote.is_ipv6() {
                continue;
            }
            match meta.len {
                0 => read(path, &mut []),
                len => buffer[..len]
                    .chunks_mut(meta.stride.max(1))
                    .for_each(|packet| read(path, packet)),
            }
        }
        count == RECEIVE_BUFFERS
    }

    /// The next packet is built where it can join the batch.
    pub fn reserve(&mut self, len: usize) -> &mut [u8] {
        let start = self.batch.map_or(0, |batch| batch.len);
        &mut self.outgoing[start..start + len]
    }

    /// Adds the reserved packet to the batch.
    pub fn join(&mut self, path: Path, len: usize) -> Result<(), Misfit> {
        let Some(batch) = &mut self.batch else {
            self.batch = Some(Batch { path, segment: len, len });
            return Ok(());
        };
        let (full_segments, tail) = (batch.len / batch.segment, batch.len % batch.segment);
        if batch.path != path
            || tail != 0
            || len > batch.segment
            || batch.len + len > MAX_BATCH_BYTES
            || full_segments >= self.max_segments
        {
            return Err(Misfit { path, bytes: batch.len..batch.len + len });
        }
        batch.len += len;
        Ok(())
    }

    /// Starts the next batch, once the last has gone.
    pub fn begin(&mut self, Misfit { path, bytes }: Misfit) {
        self.batch = Some(Batch { path, segment: bytes.len(), len: bytes.len() });
        self.outgoing.copy_within(bytes, 0);
    }

    pub fn batch(&self) -> Option<Batch> {
        self.batch
    }

    pub fn retry_segmenting(&mut self) {
        self.unsegmented.clear();
    }

    /// For the caller to send another way.
    pub fn take_batch(&mut self) -> impl Iterator<Item = &[u8]> {
        let batch = self.batch.take().into_iter();
        batch.flat_map(|batch| self.outgoing[..batch.len].chunks(batch.segment))
    }

    /// Whether a qdisc or the driver may still hold a packet of this socket's.
    pub fn has_queued(&mut self) -> bool {
        if self.may_have_queued {
            let mut bytes: libc::c_int = 0;
            // SAFETY: this request writes one int.
            let result = unsafe { libc::ioctl(self.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
            self.may_have_queued = result != 0 || bytes != 0;
        }
        self.may_have_queued
    }

    /// Returns the number of packets.
    pub fn flush(&mut self) -> u64 {
        let Some(batch) = self.batch.take() else { return 0 };
        self.may_have_queued = true;
        self.send_batch(batch);
        batch.packets() as u64
    }

    fn send_batch(&mut self, Batch { path, segment, len }: Batch) {
        // A peer's generic XDP would take a short batch for one packet.
        let batched =
            len > segment && len > MAX_PACKET && !self.unsegmented.contains(&path.remote.ip());
        let refusal = match batched.then(|| self.send(path, 0..len, Some(segment))) {
            Some(Ok(())) => return,
            Some(Err(error)) => error.raw_os_error(),
            None => None,
        };
        let errors_before = self.send_errors;
        for start in (0..len).step_by(segment) {
            if let Err(error) = self.send(path, start..len.min(start + segment), None) {
                self.send_errors += 1;
                self.send_refused += u64::from(error.raw_os_error() == Some(libc::EPERM));
            }
        }
        // GSO can fail long after it passed its probe.
        if self.send_errors == errors_before && matches!(refusal, Some(libc::EIO | libc::EINVAL)) {
            if self.unsegmented.len() >= MAX_UNSEGMENTED_PEERS {
                self.unsegmented.clear();
            }
            self.unsegmented.insert(path.remote.ip());
        }
    }

    fn send(
        &mut self,
        path: Path,
        bytes: Range<usize>,
        segment_size: Option<usize>,
    ) -> io::Result<()> {
        let mut destination = path.remote;
        if let (SocketAddr::V6(_), IpAddr::V4(remote)) = (self.address, destination.ip()) {
            destination.set_ip(remote.to_ipv6_mapped().into());
        }
        let contents = &self.outgoing[bytes];
        let transmit =
            Transmit { destination, ecn: None, contents, segment_size, src_ip: Some(path.local) };
        let send = || self.state.try_send((&self.socket).into(), &transmit);
        match send() {
            // A qdisc's drop, which is reported only to a socket that listens for ICMP.
            Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => Ok(()),
            // The error was an earlier packet's.
            Err(_) if self.closed_ports.read(&self.socket) => send(),
            result => result,
        }
    }
}

impl AsRawFd for Udp {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::net::{Ipv4Addr, UdpSocket};

    #[test]
    fn closed_port_is_reported_and_costs_no_packet_to_another_peer() {
        for (listen, ip) in [("0.0.0.0:0", "127.0.0.1"), ("[::]:0", "127.0.0.1"), ("[::]:0", "::1")]
        {
            let (local, lab) = (
                ip.parse().unwrap(),
                minimalt_lab::Lab::direct(minimalt_lab::Offloads::Wire, 1).unwrap(),
            );
            let (receiver, socket) = lab.client.enter(|| {
                (
                    UdpSocket::bind((local, 7)).unwrap(),
                    bind_socket(listen.parse().unwrap(), false).unwrap(),
                )
            });
            let mut udp = Udp::new(socket).unwrap();
            receiver.set_read_timeout(Some(minimalt_lab::PATIENCE)).unwrap();
            for port in [9, 7].repeat(2000) {
                assert!(udp.join(Path { local, remote: (local, port).into() }, 50).is_ok());
                udp.flush();
                assert!(port == 9 || receiver.recv(&mut [0; 99]).unwrap() == 50);
            }
            assert_eq!(Vec::from_iter(udp.take_closed_ports()), [(local, 9).into()]);
        }
    }

    #[test]
    fn batch_is_resent_unsegmented_when_gso_starts_to_fail() {
        let receiver = UdpSocket::bind("127.0.0.1:0").unwrap();
        receiver.set_read_timeout(Some(minimalt_lab::PATIENCE)).unwrap();
        let path =
            Path { local: Ipv4Addr::LOCALHOST.into(), remote: receiver.local_addr().unwrap() };
        let mut udp =
            Udp::new(bind_socket(SocketAddr::new(path.local, 0), false).unwrap()).unwrap();
        // An error that is not GSO's own must not turn it off.
        for _ in 0..2 {
            assert!(
                udp.join(Path { remote: SocketAddr::new(path.local, 0), ..path }, 1200).is_ok()
            );
        }
        udp.flush();
        assert!(udp.send_errors == 2 && udp.unsegmented.is_empty());
        // SAFETY: the option is one int. Without checksums the kernel refuses GSO with EINVAL.
        let set = unsafe {
            libc::setsockopt(
                udp.as_raw_fd(),
                libc::SOL_SOCKET,
                libc::SO_NO_CHECK,
                (&1 as *const i32).cast(),
                4,
            )
        };
        assert_eq!(set, 0);

        let lengths = [1200, 1200, 1200, 70];
        for len in lengths {
            udp.reserve(MAX_PACKET);
            assert!(udp.join(path, len).is_ok());
        }
        udp.flush();
        assert_eq!(lengths.map(|_| receiver.recv(&mut [0; 5000]).unwrap()), lengths);
        assert_eq!(Vec::from_iter(udp.unsegmented), [path.remote.ip()], "other peers keep GSO");
    }
}
