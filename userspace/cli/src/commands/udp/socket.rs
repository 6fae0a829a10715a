//! A UDP listener that answers from the address it was asked at, as a wildcard one otherwise fails
//! to on a host with several.

use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, sendmsg, setsockopt,
    sockopt,
};
use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::AsRawFd;
use tokio::io::Interest;
use tokio::net::UdpSocket;

/// The kernel grants at most `net.core.rmem_max`.
const RECEIVE_BUFFER: usize = 4 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Ends {
    pub source: SocketAddr,
    local: IpAddr,
}

pub(super) struct Listener(UdpSocket);

impl Listener {
    pub async fn bind(address: SocketAddr) -> io::Result<Self> {
        let socket = UdpSocket::bind(address).await?;
        setsockopt(&socket, sockopt::RcvBuf, &RECEIVE_BUFFER)?;
        match address {
            SocketAddr::V4(_) => setsockopt(&socket, sockopt::Ipv4PacketInfo, &true)?,
            // This reports IPv4 too, as mapped addresses.
            SocketAddr::V6(_) => setsockopt(&socket, sockopt::Ipv6RecvPacketInfo, &true)?,
        }
        Ok(Self(socket))
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }

    pub async fn receive(&self, buffer: &mut [u8]) -> io::Result<(usize, Ends)> {
        let mut control = nix::cmsg_space!(libc::in6_pktinfo);
        let receive = || {
            let (fd, mut parts) = (self.0.as_raw_fd(), [IoSliceMut::new(buffer)]);
            let received =
                recvmsg::<SockaddrStorage>(fd, &mut parts, Some(&mut control), MsgFlags::empty())?;
            let local = received.cmsgs()?.find_map(|message| match message {
                ControlMessageOwned::Ipv4PacketInfo(info) => {
                    Some(Ipv4Addr::from(info.ipi_spec_dst.s_addr.to_ne_bytes()).into())
                }
                ControlMessageOwned::Ipv6PacketInfo(info) => Some(info.ipi6_addr.s6_addr.into()),
                _ => None,
            });
            let source = received.address.and_then(|address| {
                let v4 = address.as_sockaddr_in().map(|v4| SocketAddr::from(*v4));
                v4.or_else(|| address.as_sockaddr_in6().map(|v6| SocketAddr::from(*v6)))
            });
            let (source, local) = source.zip(local).ok_or(io::ErrorKind::InvalidData)?;
            Ok((received.bytes, Ends { source, local }))
        };
        self.0.async_io(Interest::READABLE, receive).await
    }

    pub async fn answer(&self, ends: Ends, payload: &[u8]) -> io::Result<()> {
        let (to, parts) = (SockaddrStorage::from(ends.source), [IoSlice::new(payload)]);
        let send_from = |local: ControlMessage| {
            Ok(sendmsg(self.0.as_raw_fd(), &parts, &[local], MsgFlags::empty(), Some(&to))?)
        };
        let send = || match ends.local {
            IpAddr::V4(local) => send_from(ControlMessage::Ipv4PacketInfo(&libc::in_pktinfo {
                ipi_ifindex: 0,
                ipi_spec_dst: libc::in_addr { s_addr: u32::from_ne_bytes(local.octets()) },
                ipi_addr: libc::in_addr { s_addr: 0 },
            })),
            IpAddr::V6(local) => send_from(ControlMessage::Ipv6PacketInfo(&libc::in6_pktinfo {
                ipi6_addr: libc::in6_addr { s6_addr: local.octets() },
                ipi6_ifindex: 0,
            })),
        };
        self.0.async_io(Interest::WRITABLE, send).await.map(drop)
    }
}
