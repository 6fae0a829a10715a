//! The UDP carrier: a kernel socket, batched by GSO and GRO.

mod icmp;

use crate::carrier::{Batch, Carrier, PortCounters, Received};
use foldhash::HashSet;
use icmp::ClosedPorts;
use minimalt_proto::limits::MAX_PACKET;
use minimalt_proto::{Ecn, Path, Time};
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use nix::sys::socket::{setsockopt, sockopt};
use quinn_udp::{EcnCodepoint, RecvMeta, Transmit, UdpSocketState};
use socket2::{Domain, Socket, Type};
use std::cell::Cell;
use std::io::{self, IoSliceMut};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

const SOCKET_BUFFER: usize = 8 << 20;
const RECEIVE_BUFFERS: usize = 16;
/// The longest that GRO merges to.
const RECEIVE_BUFFER_LEN: usize = 65_536;
/// Enough to pass one router.
const SHORT_HOP_LIMIT: u32 = 2;
const MAX_PEERS_WITHOUT_GSO: usize = 4096;

pub struct Udp {
    socket: Socket,
    state: UdpSocketState,
    address: SocketAddr,
    is_readable: bool,
    may_have_queued: Cell<bool>,
    incoming: Box<[u8]>,
    /// Kept here, since quinn-udp turns GSO off on any EINVAL, such as that for a lost address.
    max_segments: usize,
    /// GSO fails on some routes, such as those through IPsec.
    peers_without_gso: HashSet<IpAddr>,
    /// False while an access router would get a batch whole, and take it for one packet.
    pub(crate) batches_leave_subnet: bool,
    closed_ports: ClosedPorts,
    counters: PortCounters,
}

fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}

impl AsFd for Udp {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Lets a socket bind to an address that this host does not have yet.
pub fn allow_absent_address(socket: &Socket, address: SocketAddr) -> io::Result<()> {
    match address {
        // It would also let a wildcard socket send from an address that the host has lost.
        _ if address.ip().is_unspecified() => Ok(()),
        SocketAddr::V4(_) => socket.set_freebind_v4(true),
        SocketAddr::V6(_) => socket.set_freebind_v6(true),
    }
}

impl Udp {
    /// The address may be one that this host gets only later.
    pub fn bind(address: SocketAddr, reuse_port: bool) -> io::Result<Self> {
        let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        allow_absent_address(&socket, address)?;
        socket.set_reuse_port(reuse_port)?;
        socket.bind(&address.into())?;
        // Without privilege the system's maximum applies.
        if setsockopt(&socket, sockopt::RcvBufForce, &SOCKET_BUFFER).is_err() {
            socket.set_recv_buffer_size(SOCKET_BUFFER)?;
        }
        if setsockopt(&socket, sockopt::SndBufForce, &SOCKET_BUFFER).is_err() {
            socket.set_send_buffer_size(SOCKET_BUFFER)?;
        }
        Self::from_socket(socket)
    }

    /// For one that [`Self::bind`] has made. Another process may still be using it.
    pub fn from_socket(socket: Socket) -> io::Result<Self> {
        let state = UdpSocketState::new((&socket).into())?;
        // quinn-udp asks for timestamps, which leave no room for the ECN field of merged datagrams.
        // This fails only where there is no such option, as under qemu-user.
        let _ = setsockopt(&socket, sockopt::ReceiveTimestampns, &false);
        Ok(Self {
            max_segments: state.max_gso_segments(),
            peers_without_gso: HashSet::default(),
            batches_leave_subnet: true,
            closed_ports: ClosedPorts::new(&socket),
            state,
            address: socket.local_addr()?.as_socket().ok_or(io::ErrorKind::InvalidInput)?,
            socket,
            is_readable: true,
            may_have_queued: Cell::new(false),
            incoming: vec![0; RECEIVE_BUFFERS * RECEIVE_BUFFER_LEN].into(),
            counters: PortCounters::default(),
        })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Only the access router's program raises a hop limit of 1. While that is not running, no
    /// packet leaves the site under this host's own address.
    pub(crate) fn stay_behind_router(&mut self) -> io::Result<()> {
        self.batches_leave_subnet = false;
        self.socket.set_unicast_hops_v6(1)
    }

    pub fn max_segments(&self) -> usize {
        self.max_segments
    }

    pub fn take_closed_ports(&mut self) -> HashSet<SocketAddr> {
        self.closed_ports.take(&self.socket)
    }

    pub fn set_gro(&self, is_on: bool) {
        // It fails only on a kernel without GRO for UDP.
        let _ = setsockopt(&self.socket, sockopt::UdpGroSegment, &is_on);
    }

    /// Whether a packet that it sent still waits in a qdisc or a driver.
    pub fn has_queued(&self) -> bool {
        self.may_have_queued.update(|may| may && crate::sys::has_unsent_bytes(&self.socket));
        self.may_have_queued.get()
    }

    pub fn retry_gso(&mut self) {
        self.peers_without_gso.clear();
    }

    /// Sends one packet, which may be empty. An error is as a loss.
    pub fn send_one(&mut self, path: Path, packet: &[u8]) {
        let _ = self.transmit((path, Ecn::NotEct), packet, None);
    }

    /// As [`Self::send_one`], for a packet that is to expire at the second router.
    pub(crate) fn send_short_lived(&mut self, path: Path, packet: &[u8]) {
        let set_limit = |socket: &Socket, limit| match path.remote {
            SocketAddr::V4(_) => socket.set_ttl_v4(limit),
            SocketAddr::V6(_) => socket.set_unicast_hops_v6(limit),
        };
        if set_limit(&self.socket, SHORT_HOP_LIMIT).is_ok() {
            self.send_one(path, packet);
            // As an int this is -1, which restores the route's default.
            let _ = set_limit(&self.socket, u32::MAX);
        }
    }

    fn transmit(
        &mut self,
        (path, ecn): (Path, Ecn),
        contents: &[u8],
        segment_size: Option<usize>,
    ) -> io::Result<()> {
        let mut destination = path.remote;
        if let (SocketAddr::V6(_), IpAddr::V4(remote)) = (self.address, destination.ip()) {
            destination.set_ip(remote.to_ipv6_mapped().into());
        }
        let ecn = EcnCodepoint::from_bits(ecn as u8);
        let transmit =
            Transmit { destination, ecn, contents, segment_size, src_ip: Some(path.local) };
        let send = || self.state.try_send((&self.socket).into(), &transmit);
        match send() {
            // A qdisc dropped it. The kernel reports that only because IP_RECVERR is on.
            Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => Ok(()),
            // The error belonged to an earlier packet.
            Err(_) if self.closed_ports.read(&self.socket) => send(),
            result => result,
        }
    }
}

impl Carrier for Udp {
    fn register(&mut self, registry: &Registry, token: Token) -> io::Result<()> {
        registry.register(&mut SourceFd(&self.socket.as_raw_fd()), token, Interest::READABLE)
    }

    fn on_ready(&mut self) {
        self.is_readable = true;
    }

    #[inline]
    fn receive(&mut self, deliver: &mut dyn FnMut(Received)) -> bool {
        if !self.is_readable {
            return false;
        }
        let mut chunks = self.incoming.chunks_exact_mut(RECEIVE_BUFFER_LEN);
        let mut buffers: [_; RECEIVE_BUFFERS] =
            std::array::from_fn(|_| IoSliceMut::new(chunks.next().expect("one for each")));
        let mut metas = [RecvMeta::default(); RECEIVE_BUFFERS];
        let count = match self.state.recv((&self.socket).into(), &mut buffers, &mut metas) {
            Ok(count) => count,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => 0,
            Err(_) => {
                self.closed_ports.read(&self.socket);
                return true;
            }
        };
        for (buffer, meta) in buffers.iter_mut().zip(&metas[..count]) {
            let local = meta.dst_ip.unwrap_or(self.address.ip()).to_canonical();
            let path = Path::udp(local, canonical(meta.addr));
            // No answer could be sent from a multicast address, or across families.
            if local.is_multicast() || local.is_ipv6() != path.remote.is_ipv6() {
                continue;
            }
            let ecn = Ecn::from_bits(meta.ecn.map_or(0, |ecn| ecn as u8));
            let mut deliver = |bytes: &mut [u8]| {
                self.counters.received_udp += 1;
                deliver(Received {
                    path,
                    ecn,
                    bytes,
                    admitted: None,
                    ingress: None,
                    is_spread: true,
                });
            };
            match meta.len {
                0 => deliver(&mut []),
                len => buffer[..len].chunks_mut(meta.stride.max(1)).for_each(deliver),
            }
        }
        self.is_readable = count == RECEIVE_BUFFERS;
        self.is_readable
    }

    fn send(&mut self, _: Time, batch: &Batch) -> bool {
        let Batch { path, ecn, segment_len, bytes, .. } = *batch;
        self.may_have_queued.set(true);
        self.counters.sent_udp += batch.packets().len() as u64;
        // A peer's generic XDP would take a short batch for one packet.
        let uses_gso = bytes.len() > segment_len.max(MAX_PACKET)
            && !self.peers_without_gso.contains(&path.remote.ip())
            && (self.batches_leave_subnet || !path.leaves_subnet());
        let gso_error = match uses_gso.then(|| self.transmit((path, ecn), bytes, Some(segment_len)))
        {
            Some(Ok(())) => return true,
            Some(Err(error)) => error.raw_os_error(),
            None => None,
        };
        let errors_before = self.counters.send_errors;
        for packet in batch.packets() {
            if let Err(error) = self.transmit((path, ecn), packet, None) {
                self.counters.send_errors += 1;
                self.counters.send_refused += u64::from(error.raw_os_error() == Some(libc::EPERM));
            }
        }
        // If the packets went one by one, the fault was GSO's, although it passed quinn-udp's probe.
        if self.counters.send_errors == errors_before
            && matches!(gso_error, Some(libc::EIO | libc::EINVAL))
        {
            if self.peers_without_gso.len() >= MAX_PEERS_WITHOUT_GSO {
                self.retry_gso();
            }
            self.peers_without_gso.insert(path.remote.ip());
        }
        true
    }

    fn counters(&self) -> PortCounters {
        self.counters
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use minimalt_lab::{Lab, Offloads, PATIENCE};
    use std::net::UdpSocket;

    /// Sends `len` bytes in packets of 1,200, to a port of the `local` address.
    fn send(udp: &mut Udp, local: IpAddr, port: u16, len: usize) {
        let (path, bytes) = (Path::udp(local, (local, port).into()), &vec![0; len]);
        let batch = Batch {
            path,
            source_port: 0,
            ecn: Ecn::Ect0,
            ingress: None,
            segment_len: 1200,
            bytes,
            udp_is_busy: &|| false,
        };
        udp.send(Time::ZERO, &batch);
    }

    #[test]
    fn closed_port_is_reported_and_costs_no_packet_to_another_peer() {
        for (listen, ip) in [("0.0.0.0:0", "127.0.0.1"), ("[::]:0", "127.0.0.1"), ("[::]:0", "::1")]
        {
            let (local, lab) = (ip.parse().unwrap(), Lab::direct(Offloads::Wire, 1).unwrap());
            let receiver = lab.client.enter(|| UdpSocket::bind((local, 7))).unwrap();
            let mut udp = lab.client.enter(|| Udp::bind(listen.parse().unwrap(), false)).unwrap();
            receiver.set_read_timeout(Some(PATIENCE)).unwrap();
            for port in [9, 7].repeat(2000) {
                send(&mut udp, local, port, 50);
                assert!(port == 9 || receiver.recv(&mut [0; 99]).unwrap() == 50);
            }
            assert_eq!(Vec::from_iter(udp.take_closed_ports()), [(local, 9).into()]);
        }
    }

    #[test]
    fn merged_datagrams_keep_their_ecn_mark() {
        for (listen, ip) in [("0.0.0.0:0", "127.0.0.1"), ("[::]:0", "127.0.0.1"), ("[::]:0", "::1")]
        {
            let lab = Lab::direct(Offloads::Wire, 1).unwrap();
            let mut udp = lab.client.enter(|| Udp::bind(listen.parse().unwrap(), false)).unwrap();
            let (port, mut marks) = (udp.address.port(), Vec::new());
            send(&mut udp, ip.parse().unwrap(), port, 3600);
            udp.receive(&mut |packet| marks.push(packet.ecn));
            assert_eq!(marks, [Ecn::Ect0; 3], "{listen} from {ip}");
        }
    }

    #[test]
    #[allow(unsafe_code, reason = "no safe wrapper has SO_NO_CHECK")]
    fn batch_is_resent_unsegmented_when_gso_starts_to_fail() {
        let receiver = UdpSocket::bind("127.0.0.1:0").unwrap();
        receiver.set_read_timeout(Some(PATIENCE)).unwrap();
        let peer = receiver.local_addr().unwrap();
        let mut udp = Udp::bind(SocketAddr::new(peer.ip(), 0), false).unwrap();
        // An error that GSO did not cause must not turn it off.
        send(&mut udp, peer.ip(), 0, 2400);
        assert!(udp.counters.send_errors == 2 && udp.peers_without_gso.is_empty());

        // Without checksums the kernel refuses GSO with EINVAL.
        let (socket, on) = (udp.socket.as_raw_fd(), std::ptr::from_ref(&1i32).cast());
        // SAFETY: the option is one int.
        let result =
            unsafe { libc::setsockopt(socket, libc::SOL_SOCKET, libc::SO_NO_CHECK, on, 4) };
        assert_eq!(result, 0);
        send(&mut udp, peer.ip(), peer.port(), 3670);
        assert_eq!(
            [(); 4].map(|()| receiver.recv(&mut [0; 5000]).unwrap()),
            [1200, 1200, 1200, 70]
        );
        assert_eq!(Vec::from_iter(udp.peers_without_gso), [peer.ip()], "other peers keep GSO");
    }
}
