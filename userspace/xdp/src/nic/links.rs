//! The host's links, by blocking netlink requests.

use crate::AttachMode;
use minimalt_io::netlink::request;
use netlink_packet_core::{NLM_F_ACK, NLM_F_DUMP};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::link::{
    BondMode, InfoBond, InfoData, InfoKind, InfoVlan, LinkAttribute, LinkFlags, LinkInfo,
    LinkLayerType, LinkMessage, LinkXdp, XdpAttached,
};
use netlink_sys::{Socket, protocols::NETLINK_ROUTE};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

const XDP_FLAGS_REPLACE: u32 = 1 << 4;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub is_ethernet: bool,
    pub is_up: bool,
    pub mtu: u32,
    pub mac: Option<[u8; 6]>,
    /// Of a virtual link.
    pub kind: Option<InfoKind>,
    /// The link that it is stacked on, if that is in this namespace.
    pub lower: Option<u32>,
    /// The bond or bridge that it is a port of.
    pub controller: Option<u32>,
    pub vlan: Option<u16>,
    pub bond_mode: Option<BondMode>,
    /// The ID of its XDP program.
    pub program: Option<(u32, AttachMode)>,
}

impl From<LinkMessage> for Link {
    fn from(LinkMessage { header, attributes, .. }: LinkMessage) -> Self {
        let mut link = Self {
            index: header.index,
            is_ethernet: header.link_layer_type == LinkLayerType::Ether,
            is_up: header.flags.contains(LinkFlags::Up),
            ..Self::default()
        };
        let is_local = !attributes.iter().any(|held| matches!(held, LinkAttribute::LinkNetNsId(_)));
        for attribute in attributes {
            match attribute {
                LinkAttribute::IfName(name) => link.name = name,
                LinkAttribute::Address(mac) => link.mac = mac.try_into().ok(),
                LinkAttribute::Mtu(mtu) => link.mtu = mtu,
                LinkAttribute::Link(lower) if is_local => link.lower = Some(lower),
                LinkAttribute::Controller(index) => link.controller = Some(index),
                LinkAttribute::Xdp(parts) => link.program = program(&parts),
                LinkAttribute::LinkInfo(parts) => parts.into_iter().for_each(|part| link.add(part)),
                _ => {}
            }
        }
        link
    }
}

fn program(parts: &[LinkXdp]) -> Option<(u32, AttachMode)> {
    parts.iter().find_map(|part| match part {
        LinkXdp::DrvProgId(id) => Some((*id, AttachMode::Native)),
        LinkXdp::SkbProgId(id) => Some((*id, AttachMode::Generic)),
        LinkXdp::ProgId(id) if parts.contains(&LinkXdp::Attached(XdpAttached::Driver)) => {
            Some((*id, AttachMode::Native))
        }
        _ => None,
    })
}

impl Link {
    fn add(&mut self, info: LinkInfo) {
        match info {
            LinkInfo::Kind(kind) => self.kind = Some(kind),
            LinkInfo::Data(InfoData::Vlan(parts)) => {
                let id = |part| if let InfoVlan::Id(id) = part { Some(id) } else { None };
                self.vlan = parts.into_iter().find_map(id);
            }
            LinkInfo::Data(InfoData::Bond(parts)) => {
                let mode = |part| if let InfoBond::Mode(mode) = part { Some(mode) } else { None };
                self.bond_mode = parts.into_iter().find_map(mode);
            }
            _ => {}
        }
    }

    fn query(index: u32, flags: u16) -> io::Result<Vec<Self>> {
        let mut query = LinkMessage::default();
        query.header.index = index;
        let answers = request(&Socket::new(NETLINK_ROUTE)?, Message::GetLink(query), flags)?;
        let link =
            |answer| if let Message::NewLink(link) = answer { Some(link.into()) } else { None };
        Ok(answers.into_iter().filter_map(link).collect())
    }

    pub fn all() -> io::Result<Vec<Self>> {
        Self::query(0, NLM_F_DUMP)
    }

    pub(crate) fn get(index: u32) -> io::Result<Self> {
        Self::query(index, NLM_F_ACK)?.pop().ok_or(io::Error::from_raw_os_error(libc::ENODEV))
    }

    /// Changes a link's XDP program from `old` to `new`, or fails with EEXIST if it has another.
    pub(crate) fn replace_program(
        index: u32,
        mode: AttachMode,
        old: Option<BorrowedFd>,
        new: Option<BorrowedFd>,
    ) -> io::Result<()> {
        let [old, new] = [old, new].map(|program| program.map_or(-1, |fd| fd.as_raw_fd()));
        let mut message = LinkMessage::default();
        message.header.index = index;
        message.attributes.push(LinkAttribute::Xdp(vec![
            LinkXdp::Fd(new),
            LinkXdp::ExpectedFd(old.cast_unsigned()),
            LinkXdp::Flags(mode.flag() | XDP_FLAGS_REPLACE),
        ]));
        request(&Socket::new(NETLINK_ROUTE)?, Message::SetLink(message), NLM_F_ACK).map(drop)
    }
}
