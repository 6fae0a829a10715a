//! What a link's driver reports. Asking needs no privilege.

use netlink_packet_core::{NLM_F_REQUEST, NlasIterator};
use netlink_sys::{Socket, SocketAddr, protocols::NETLINK_GENERIC};
use nix::errno::Errno;
use std::ffi::CStr;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;

const GET_DRIVER_INFO: u32 = 0x03;
const GET_FLAGS: u32 = 0x25;
const SET_GRO: u32 = 0x2c;
const GET_CHANNELS: u32 = 0x3c;
const FLAG_RX_VLAN: u32 = 1 << 8;
const FLAG_LRO: u32 = 1 << 15;
/// The size of `struct ethtool_drvinfo`, the longest answer to those commands.
const ANSWER_WORDS: usize = 49;

const NETDEV_GET: u8 = 1;
const NETDEV_INDEX: u16 = 1;
const NETDEV_XDP_FEATURES: u16 = 3;

/// Bits of `enum netdev_xdp_act`.
#[derive(Debug, Clone, Copy)]
pub enum Feature {
    Native = 1,
    /// On a veth: its other end takes the frames that XDP sends.
    Transmit = 1 << 2,
    ZeroCopy = 1 << 3,
    MultiBuffer = 1 << 5,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Driver {
    pub name: String,
    /// Each is 0 if the driver does not report it.
    pub receive_queues: u32,
    pub send_queues: u32,
    pub max_receive_queues: u32,
    /// It counts pairs of queues, as `ethtool -L combined` sets them.
    pub has_combined_channels: bool,
    pub strips_vlan_tags: bool,
    pub has_lro: bool,
    /// Kernels before 6.3 do not report it.
    pub features: Option<u64>,
}

#[allow(unsafe_code, reason = "no safe wrapper has SIOCETHTOOL")]
fn run(socket: &UnixDatagram, link: &str, command: [u32; 2]) -> io::Result<[u32; ANSWER_WORDS]> {
    let mut answer = [0u32; ANSWER_WORDS];
    answer[..2].copy_from_slice(&command);
    let mut request = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_data: answer.as_mut_ptr().cast() },
    };
    let name = request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut();
    name.zip(link.bytes()).for_each(|(to, from)| *to = from as libc::c_char);
    // SAFETY: each of our commands writes at most ANSWER_WORDS words.
    let result = unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL, &raw mut request) };
    Ok(Errno::result(result).map(|_| answer)?)
}

/// The words after the command, or zeroes if the driver does not answer.
fn ask<const WORDS: usize>(socket: &UnixDatagram, link: &str, command: u32) -> [u32; WORDS] {
    let answer = run(socket, link, [command, 0]).unwrap_or([0; ANSWER_WORDS]);
    std::array::from_fn(|word| answer[1 + word])
}

/// A veth takes the frames that XDP sends from its other end only with this. It needs CAP_NET_ADMIN.
pub fn enable_gro(link: &str) -> io::Result<()> {
    run(&UnixDatagram::unbound()?, link, [SET_GRO, 1]).map(drop)
}

/// Sends a generic netlink command with one attribute, and returns one attribute of the answer.
fn ask_family<const LEN: usize>(
    socket: &Socket,
    (family, command): (u16, u8),
    (attribute, value): (u16, &[u8]),
    wanted: u16,
) -> Option<[u8; LEN]> {
    const HEADERS: usize = 20;
    let attribute_len = 4 + value.len();
    let len = HEADERS + attribute_len.next_multiple_of(4);
    let mut message = [
        &(len as u32).to_ne_bytes()[..],
        &family.to_ne_bytes(),
        &NLM_F_REQUEST.to_ne_bytes(),
        &[0; 8],
        &[command, 1, 0, 0],
        &(attribute_len as u16).to_ne_bytes(),
        &attribute.to_ne_bytes(),
        value,
    ]
    .concat();
    message.resize(len, 0);
    socket.send_to(&message, &SocketAddr::new(0, 0), 0).ok()?;
    let (answer, _) = socket.recv_from_full().ok()?;
    // An error has another type than the request.
    let attributes = answer.get(HEADERS..).filter(|_| answer[4..6] == family.to_ne_bytes())?;
    let found =
        NlasIterator::new(attributes).map_while(Result::ok).find(|nla| nla.kind() == wanted)?;
    found.value().try_into().ok()
}

fn xdp_features(socket: &Socket, index: u32) -> Option<u64> {
    let family = ask_family(
        socket,
        (libc::GENL_ID_CTRL as u16, libc::CTRL_CMD_GETFAMILY as u8),
        (libc::CTRL_ATTR_FAMILY_NAME as u16, b"netdev\0"),
        libc::CTRL_ATTR_FAMILY_ID as u16,
    )?;
    let command = (u16::from_ne_bytes(family), NETDEV_GET);
    ask_family(socket, command, (NETDEV_INDEX, &index.to_ne_bytes()), NETDEV_XDP_FEATURES)
        .map(u64::from_ne_bytes)
}

impl Driver {
    pub fn of(link: &super::Link) -> io::Result<Self> {
        let (socket, netlink) = (UnixDatagram::unbound()?, Socket::new(NETLINK_GENERIC)?);
        let name = ask::<8>(&socket, &link.name, GET_DRIVER_INFO).map(u32::to_ne_bytes);
        let name = CStr::from_bytes_until_nul(name.as_flattened()).unwrap_or_default();
        let [max_receive, _, _, max_combined, receive, send, _, combined] =
            ask(&socket, &link.name, GET_CHANNELS);
        let [flags] = ask(&socket, &link.name, GET_FLAGS);
        Ok(Self {
            name: name.to_string_lossy().into(),
            receive_queues: receive + combined,
            send_queues: send + combined,
            max_receive_queues: max_receive.max(max_combined),
            has_combined_channels: combined > 0,
            strips_vlan_tags: flags & FLAG_RX_VLAN != 0,
            has_lro: flags & FLAG_LRO != 0,
            features: xdp_features(&netlink, link.index),
        })
    }

    pub fn has(&self, feature: Feature) -> Option<bool> {
        self.features.map(|features| features & feature as u64 != 0)
    }
}
