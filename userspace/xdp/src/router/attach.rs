//! Attaches the access router's programs to its two interfaces.

use super::{EGRESS, Programs, Side};
use crate::error::flatten;
use crate::{AttachMode, Link, syscalls};
use aya::programs::{TcAttachType, tc};
use aya::util::KernelVersion;
use minimalt_io::SetupError;
use netlink_packet_route::link::InfoKind;
use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

#[derive(Debug, Clone, Default)]
pub struct Interface {
    pub name: String,
    pub index: u32,
    pub mtu: u32,
    /// Its packets may come from a sender on this machine, such as a container or a guest.
    pub is_virtual: bool,
}

impl Interface {
    pub fn find(name: &str, side: Side) -> Result<Self, SetupError> {
        let fix =
            format!("set `router.{}` to an Ethernet interface that `ip link` shows", side.name());
        match Link::all()?.into_iter().find(|link| link.name == name) {
            Some(Link { name, index, mtu, kind, is_ethernet: true, .. }) => {
                Ok(Self { name, index, mtu, is_virtual: kind.is_some() })
            }
            Some(_) => Err(SetupError::new(format!("{name} is not Ethernet"), fix)),
            None => Err(SetupError::new(format!("there is no interface {name:?}"), fix)),
        }
    }

    /// Reads its MTU again. False if it has gone, but not if the kernel cannot be asked.
    pub fn refresh(&mut self) -> bool {
        self.link().map_or(true, |link| link.map(|link| self.mtu = link.mtu).is_some())
    }

    fn link(&self) -> io::Result<Option<Link>> {
        Ok(Link::all()?.into_iter().find(|link| link.index == self.index))
    }

    /// `None` if it has gone, or no longer has a program.
    pub fn mode(&self) -> Option<AttachMode> {
        self.link().ok()??.program.map(|(_, mode)| mode)
    }

    /// Generic XDP, and a tap's, are given a local sender's GSO batch as one packet.
    pub fn splits_batches(&self) -> bool {
        let is_tap = |link: Link| link.kind == Some(InfoKind::Tun);
        self.mode() == Some(AttachMode::Native) && !self.link().ok().flatten().is_none_or(is_tap)
    }
}

/// The programs stay attached for as long as this lives.
pub struct Attachment {
    programs: Programs,
    /// With each interface's index, the inside first.
    links: Vec<(u32, OwnedFd)>,
}

fn cannot_attach(name: &str, error: &io::Error) -> SetupError {
    let fix = match error.kind() {
        io::ErrorKind::ResourceBusy | io::ErrorKind::AlreadyExists => {
            "stop the other XDP program there; the router does not share an interface"
        }
        _ => "run as root, on Linux 6.1 or later; `dmesg` may say more",
    };
    SetupError::new(format!("cannot attach the access router to {name}: {error}"), fix)
}

impl Attachment {
    /// `inherited` has a predecessor's links, which run its programs until [`Self::replace_inherited`].
    pub fn new(
        mut programs: Programs,
        interfaces: &[Interface; 2],
        mut inherited: BTreeMap<u32, OwnedFd>,
    ) -> Result<Self, SetupError> {
        let (is_first, outside, mut links) =
            (inherited.is_empty(), &interfaces[1].name, Vec::new());
        for (side, Interface { name, index, .. }) in Side::BOTH.into_iter().zip(interfaces) {
            let program = programs.descriptor(side)?;
            let attach = |mode| syscalls::link(program.as_fd(), *index, mode);
            let attach = || attach(AttachMode::Native).or_else(|_| attach(AttachMode::Generic));
            let link = inherited.remove(index).map_or_else(attach, Ok);
            links.push((*index, link.map_err(|error| cannot_attach(name, &error))?));
        }
        // Before Linux 6.6 the filter needs a qdisc, and outlives its process. Either may be there.
        if KernelVersion::current().is_ok_and(|version| version < KernelVersion::new(6, 6, 0)) {
            let _ = tc::qdisc_add_clsact(outside);
            if is_first {
                let _ = tc::qdisc_detach_program(outside, TcAttachType::Egress, EGRESS);
            }
        }
        let attached = programs.egress().attach(outside, TcAttachType::Egress);
        attached.map_err(|error| cannot_attach(outside, &flatten(error)))?;
        Ok(Self { programs, links })
    }

    /// It needs no privilege.
    pub fn replace_inherited(&self) -> io::Result<()> {
        Side::BOTH.into_iter().zip(&self.links).try_for_each(|(side, (_, link))| {
            syscalls::update_link(link.as_fd(), self.programs.descriptor(side)?.as_fd())
        })
    }

    pub fn copy_links(&self) -> io::Result<BTreeMap<u32, OwnedFd>> {
        self.links.iter().map(|(index, link)| Ok((*index, link.try_clone()?))).collect()
    }
}
