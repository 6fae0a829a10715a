//! The datagrams between a host and its relay. `docs/protocol.md` has the formats.

use minimalt_proto::limits::MAX_PACKET;
use minimalt_proto::wire::Malformed;
use minimalt_proto::wire::address::{self, ADDRESS_LEN};
use minimalt_proto::wire::codec::Reader;
use std::net::SocketAddr;

const VERSION: u8 = 0;
const HELLO: u16 = 1;
const LEASE: u16 = 2;
const BY_UDP: u16 = 3;
const BY_TCP: u16 = 4;
pub(super) const MAX_PUBLIC_ADDRESSES: usize = 4;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Terms {
    pub port: u16,
    /// The relay's own TCP port, or 0.
    pub tcp_port: u16,
    /// Where the host's packets come from.
    pub observed: SocketAddr,
    /// The port at each address that the relay advertises.
    pub public: Vec<SocketAddr>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Message<'a> {
    Hello,
    Lease(Terms),
    Packet { caller: SocketAddr, by_tcp: bool, packet: &'a [u8] },
}

impl<'a> Message<'a> {
    pub fn encode(&self) -> (u16, Vec<u8>) {
        match self {
            Self::Hello => (HELLO, vec![VERSION]),
            Self::Lease(Terms { port, tcp_port, observed, public }) => {
                let mut bytes =
                    [&[VERSION][..], &port.to_be_bytes(), &tcp_port.to_be_bytes()].concat();
                bytes.extend(
                    [observed].into_iter().chain(public).copied().flat_map(address::encode),
                );
                (LEASE, bytes)
            }
            Self::Packet { caller, by_tcp, packet } => (
                if *by_tcp { BY_TCP } else { BY_UDP },
                [&address::encode(*caller)[..], packet].concat(),
            ),
        }
    }

    /// A hello names the highest version that its sender speaks, so any will do.
    pub fn parse(function: u16, payload: &'a [u8]) -> Result<Self, Malformed> {
        let mut body = Reader(payload);
        match function {
            HELLO => Ok(Self::Hello),
            LEASE if body.byte()? == VERSION => {
                let (port, tcp_port) =
                    (u16::from_be_bytes(body.array()?), u16::from_be_bytes(body.array()?));
                let observed = address::decode(body.array()?);
                let public =
                    body.0.as_chunks::<ADDRESS_LEN>().0.iter().copied().map(address::decode);
                let public =
                    public.filter(address::is_unicast).take(MAX_PUBLIC_ADDRESSES).collect();
                (port != 0)
                    .then_some(Self::Lease(Terms { port, tcp_port, observed, public }))
                    .ok_or(Malformed)
            }
            BY_UDP | BY_TCP if payload.len() <= ADDRESS_LEN + MAX_PACKET => {
                let caller = address::decode(body.array()?);
                Ok(Self::Packet { caller, by_tcp: function == BY_TCP, packet: body.0 })
            }
            _ => Err(Malformed),
        }
    }
}
