//! A UDP listener that answers from the address it was asked at, as a wildcard one otherwise fails
//! to on a host with several.

use crate::async_socket::AsyncSocket;
use crate::listeners::bind_udp;
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, sendmsg,
};
use serde::{Deserialize, Serialize};
use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::AsRawFd;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Ends {
    pub source: SocketAddr,
    local: IpAddr,
}

pub struct UdpListener(pub(super) AsyncSocket);

impl UdpListener {
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        AsyncSocket::new(bind_udp(address, false)?).map(Self)
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        Ok(self.0.get().local_addr()?.as_socket().ok_or(io::ErrorKind::InvalidData)?)
    }

    pub async fn receive(&self, buffer: &mut [u8]) -> io::Result<(usize, Ends)> {
        let mut control = nix::cmsg_space!(libc::in6_pktinfo);
        let receive = |_: &_| {
            let (fd, mut parts) = (self.0.get().as_raw_fd(), [IoSliceMut::new(buffer)]);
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
        self.0.read_with(receive).await
    }

    pub async fn answer(&self, ends: Ends, payload: &[u8]) -> io::Result<()> {
        self.0.write_with(|_| self.try_answer(ends, payload)).await
    }

    pub(super) fn try_answer(&self, ends: Ends, payload: &[u8]) -> io::Result<()> {
        let (to, parts) = (SockaddrStorage::from(ends.source), [IoSlice::new(payload)]);
        let send_from = |local: ControlMessage| {
            Ok(sendmsg(self.0.get().as_raw_fd(), &parts, &[local], MsgFlags::empty(), Some(&to))?)
        };
        let sent: io::Result<_> = match ends.local {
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
        sent.map(drop)
    }
}
