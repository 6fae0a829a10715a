//! Two nameless network namespaces on one veth pair, with no route out. They end with this process.

use anyhow::{Context, Result};
use minimalt_flood::{CROWD, Generator, SERVER};
use minimalt_io::netlink::request;
use netlink_packet_core::{NLM_F_ACK, NLM_F_CREATE};
use netlink_packet_route::address::{AddressAttribute, AddressMessage};
use netlink_packet_route::link::{
    InfoData, InfoKind, InfoVeth, LinkAttribute, LinkFlags, LinkInfo, LinkMessage,
};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteHeader, RouteMessage, RouteType,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use nix::mount::{MsFlags, mount};
use nix::net::if_::if_nametoindex;
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::socket::LinkAddr;
use nix::unistd::{getegid, geteuid};
use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;

pub(super) const LINK: &str = "stress0";
pub(super) const CLIENT: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 2);
/// Only this process and its children see what is in it.
pub(super) const FOLDER: &str = "/tmp";

fn send(message: Message) -> Result<()> {
    let socket = netlink_sys::Socket::new(netlink_sys::protocols::NETLINK_ROUTE)?;
    Ok(request(&socket, message, NLM_F_ACK | NLM_F_CREATE).map(drop)?)
}

fn new_namespace() -> Result<File> {
    unshare(CloneFlags::CLONE_NEWNET)?;
    Ok(File::open("/proc/thread-self/ns/net")?)
}

fn veth_end(queues: u32, last: LinkAttribute) -> LinkMessage {
    let mut link = LinkMessage::default();
    let name = LinkAttribute::IfName(LINK.into());
    link.attributes =
        vec![name, LinkAttribute::NumRxQueues(queues), LinkAttribute::NumTxQueues(queues), last];
    link
}

fn bring_up(name: &str, address: Ipv4Addr, prefix_len: u8) -> Result<()> {
    let (mut link, mut assignment, index) =
        (LinkMessage::default(), AddressMessage::default(), if_nametoindex(name)?);
    (link.header.index, link.header.flags, link.header.change_mask) =
        (index, LinkFlags::Up, LinkFlags::Up);
    send(Message::SetLink(link))?;
    let header = &mut assignment.header;
    (header.family, header.index, header.prefix_len) = (AddressFamily::Inet, index, prefix_len);
    assignment.attributes = vec![AddressAttribute::Local(address.into())];
    send(Message::NewAddress(assignment))
}

fn route_crowd_to_client() -> Result<()> {
    let mut route = RouteMessage::default();
    (route.header.address_family, route.header.destination_prefix_length) =
        (AddressFamily::Inet, 16);
    (route.header.table, route.header.kind) = (RouteHeader::RT_TABLE_MAIN, RouteType::Unicast);
    route.attributes = vec![
        RouteAttribute::Destination(RouteAddress::Inet(CROWD)),
        RouteAttribute::Gateway(RouteAddress::Inet(CLIENT)),
    ];
    send(Message::NewRoute(route))
}

fn link_address() -> Result<LinkAddr> {
    let mut ours = nix::ifaddrs::getifaddrs()?.filter(|entry| entry.interface_name == LINK);
    ours.find_map(|entry| entry.address?.as_link_addr().copied()).context("the link has no address")
}

/// Gives this process a [`FOLDER`] in memory. True if that took a user namespace, in which XDP is refused.
pub(super) fn isolate() -> Result<bool> {
    let (uid, gid) = (geteuid(), getegid());
    let is_unprivileged = unshare(CloneFlags::CLONE_NEWNS).is_err();
    if is_unprivileged {
        unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS)?;
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("0 {uid} 1"))?;
        fs::write("/proc/self/gid_map", format!("0 {gid} 1"))?;
    }
    mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>)?;
    mount(Some("tmpfs"), FOLDER, Some("tmpfs"), MsFlags::empty(), Some("mode=700"))?;
    Ok(is_unprivileged)
}

/// Runs `start_server` in the server's namespace, and leaves this thread in the client's.
pub(super) fn build<T>(
    queues: u32,
    start_server: impl FnOnce() -> Result<T>,
) -> Result<(Generator, T)> {
    let (client, server) = (new_namespace()?, new_namespace()?);
    let peer = InfoData::Veth(InfoVeth::Peer(veth_end(
        queues,
        LinkAttribute::NetNsFd(client.as_raw_fd()),
    )));
    let kind = LinkAttribute::LinkInfo(vec![LinkInfo::Kind(InfoKind::Veth), LinkInfo::Data(peer)]);
    send(Message::NewLink(veth_end(queues, kind))).context("cannot make a veth pair")?;
    bring_up(LINK, SERVER, 24).and_then(|()| route_crowd_to_client())?;
    let server_address = link_address()?;

    setns(&client, CloneFlags::CLONE_NEWNET)?;
    minimalt_xdp::enable_gro(LINK)?;
    // On the loopback, an address brings its whole prefix.
    bring_up("lo", Ipv4Addr::from_bits(CROWD.to_bits() + 1), 16)
        .and_then(|()| bring_up(LINK, CLIENT, 24))?;
    let generator = Generator::open(&link_address()?, &server_address)?;

    setns(&server, CloneFlags::CLONE_NEWNET)?;
    let started = start_server()?;
    setns(&client, CloneFlags::CLONE_NEWNET)?;
    Ok((generator, started))
}
