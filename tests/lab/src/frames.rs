//! Raw frames, for the gate's tests.

use crate::Namespace;
use anyhow::{Context, Result};
use nix::sys::socket::{LinkAddr, bind};
use socket2::{Domain, Protocol, Socket, Type};
use std::os::fd::AsRawFd;

const ETH_P_ALL: u16 = 3;
const IP: usize = 14;

impl Namespace {
    pub fn link_address(&self, link: &str) -> Result<LinkAddr> {
        let mut entries =
            self.enter(|| nix::ifaddrs::getifaddrs().map(Vec::from_iter))?.into_iter();
        let address = entries.find_map(|entry| {
            entry.address.filter(|_| entry.interface_name == link)?.as_link_addr().copied()
        });
        address.with_context(|| format!("the lab has no link {link}"))
    }

    pub fn frame_socket(&self, link: &str) -> Result<Socket> {
        let every_protocol = Protocol::from(i32::from(ETH_P_ALL.to_be()));
        let socket = self.enter(|| Socket::new(Domain::PACKET, Type::RAW, Some(every_protocol)))?;
        bind(socket.as_raw_fd(), &self.link_address(link)?)?;
        Ok(socket)
    }
}

/// Ways to send a datagram that the XDP gate does not parse, but the kernel delivers.
#[derive(Debug, Clone, Copy)]
pub enum Disguise {
    /// A priority tag, which needs no VLAN interface.
    Vlan,
    /// IPv4 options, or an IPv6 extension header.
    Options,
    Fragments,
}

impl Disguise {
    pub const ALL: [Self; 3] = [Self::Vlan, Self::Options, Self::Fragments];

    /// `frame` is from [`crate::udp_frame`].
    pub fn apply(self, frame: &[u8]) -> Vec<Vec<u8>> {
        let ipv6 = frame[IP] >> 4 == 6;
        let (headers, datagram) = frame.split_at(IP + if ipv6 { 40 } else { 20 });
        let (cut, id) = (
            8 * fastrand::usize(1..=(datagram.len() - 1).max(8) / 8),
            fastrand::u16(..).to_be_bytes(),
        );
        let fragment = |offset: usize, more: bool, bytes: &[u8]| {
            if ipv6 {
                let [high, low] = (offset as u16 | u16::from(more)).to_be_bytes();
                return rebuild_v6(headers, 44, &[17, 0, high, low, 0, 0, id[0], id[1]], bytes);
            }
            let mut headers = headers.to_vec();
            headers[IP + 4..IP + 6].copy_from_slice(&id);
            headers[IP + 6..IP + 8]
                .copy_from_slice(&((offset as u16 / 8) | (u16::from(more) << 13)).to_be_bytes());
            rebuild_v4(&headers, &[], bytes)
        };
        match self {
            Self::Vlan => vec![[&frame[..12], &[0x81, 0, 0, 0], &frame[12..]].concat()],
            Self::Options if ipv6 => {
                vec![rebuild_v6(headers, 60, &[17, 0, 1, 4, 0, 0, 0, 0], datagram)]
            }
            Self::Options => vec![rebuild_v4(headers, &[1; 4], datagram)],
            Self::Fragments => {
                vec![fragment(0, true, &datagram[..cut]), fragment(cut, false, &datagram[cut..])]
            }
        }
    }
}

fn rebuild_v4(headers: &[u8], options: &[u8], body: &[u8]) -> Vec<u8> {
    let (mut header, _) =
        etherparse::Ipv4Header::from_slice(&headers[IP..]).expect("it is from udp_frame");
    header.options = options.try_into().expect("they are whole words");
    header.set_payload_len(body.len()).expect("it fits");
    header.header_checksum = header.calc_header_checksum();
    [&headers[..IP], &header.to_bytes(), body].concat()
}

fn rebuild_v6(headers: &[u8], next_header: u8, extension: &[u8], body: &[u8]) -> Vec<u8> {
    let mut frame = [headers, extension, body].concat();
    frame[IP + 4..IP + 6].copy_from_slice(&((extension.len() + body.len()) as u16).to_be_bytes());
    frame[IP + 6] = next_header;
    frame
}
