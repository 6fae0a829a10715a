//! Blocking rtnetlink requests, and notifications of network changes.

use netlink_packet_core::{NLM_F_REQUEST, NetlinkHeader, NetlinkMessage, NetlinkPayload};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_sys::{Socket, SocketAddr, protocols::NETLINK_ROUTE};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

/// `flags` must have `NLM_F_DUMP` or `NLM_F_ACK`, so that the kernel marks the end of its answer.
pub fn request(socket: &Socket, message: Message, flags: u16) -> io::Result<Vec<Message>> {
    let mut header = NetlinkHeader::default();
    header.flags = NLM_F_REQUEST | flags;
    let mut message = NetlinkMessage::new(header, NetlinkPayload::InnerMessage(message));
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    socket.send_to(&bytes, &SocketAddr::new(0, 0), 0)?;

    let mut answers = Vec::new();
    loop {
        let (datagram, _) = socket.recv_from_full()?;
        let mut rest = &datagram[..];
        while let Some(len) = rest.first_chunk().map(|len| u32::from_ne_bytes(*len) as usize) {
            // A link of a kind that the parser does not know must not hide the others.
            match NetlinkMessage::deserialize(rest).map(|reply| reply.payload) {
                Ok(NetlinkPayload::InnerMessage(answer)) => answers.push(answer),
                Ok(NetlinkPayload::Error(error)) if error.code.is_some() => {
                    return Err(error.into());
                }
                Ok(NetlinkPayload::Error(_) | NetlinkPayload::Done(_)) => return Ok(answers),
                _ => {}
            }
            rest = rest.get(len.max(1).next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Change {
    /// A neighbour or a qdisc of the interface with this index.
    OnInterface(u32),
    /// Anything else, or notifications were lost.
    Network,
}

/// A non-blocking descriptor that becomes readable when the network changes.
pub struct NetworkWatcher(Socket);

impl NetworkWatcher {
    /// Watches links, addresses, routes and rules.
    pub fn new() -> io::Result<Self> {
        Self::with_groups(&Self::NETWORK)
    }

    pub const NETWORK: [u32; 7] = [
        libc::RTNLGRP_LINK,
        libc::RTNLGRP_IPV4_IFADDR,
        libc::RTNLGRP_IPV6_IFADDR,
        libc::RTNLGRP_IPV4_ROUTE,
        libc::RTNLGRP_IPV6_ROUTE,
        libc::RTNLGRP_IPV4_RULE,
        libc::RTNLGRP_IPV6_RULE,
    ];

    pub fn with_groups(groups: &[u32]) -> io::Result<Self> {
        let mut socket = Socket::new(NETLINK_ROUTE)?;
        socket.bind(&SocketAddr::new(0, groups.iter().map(|group| 1 << (group - 1)).sum()))?;
        socket.set_non_blocking(true)?;
        Ok(Self(socket))
    }

    /// Reads all waiting notifications. True if there were any.
    pub fn take_changed(&self) -> bool {
        self.changes().count() > 0
    }

    /// Reads notifications until none is waiting.
    pub fn changes(&self) -> impl Iterator<Item = Change> {
        // The type is in `nlmsghdr`. Both `ndmsg` and `tcmsg` have the interface in their second word.
        let mut start = [0; 24];
        std::iter::from_fn(move || {
            if let Err(error) = self.0.recv(&mut &mut start[..], 0) {
                return (error.raw_os_error() == Some(libc::ENOBUFS)).then_some(Change::Network);
            }
            let [_, kind, _, _, _, interface]: [u32; 6] = bytemuck::cast(start);
            Some(match kind as u16 {
                libc::RTM_NEWNEIGH..=libc::RTM_GETNEIGH
                | libc::RTM_NEWQDISC..=libc::RTM_GETTFILTER => Change::OnInterface(interface),
                _ => Change::Network,
            })
        })
    }
}

impl AsFd for NetworkWatcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for NetworkWatcher {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}
