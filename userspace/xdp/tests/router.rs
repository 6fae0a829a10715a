//! The access router's programs in the real kernel, against the cipher in Rust.

use aya::programs::{TestRun, TestRunOptions};
use etherparse::{SlicedPacket, TransportSlice};
use minimalt_lab::{Sites, udp_frame};
use minimalt_proto::wire::prefix::{Prefix, Suffix, TRAILER_PORT};
use minimalt_proto::wire::token::Token;
use minimalt_sodium::siphash64;
use minimalt_xdp::router::bindings::*;
use minimalt_xdp::router::{Interface, Maps, Programs, Side, cipher};
use std::net::{Ipv6Addr, SocketAddr, SocketAddrV6};

const XDP_DROP: u32 = 1;
const HOST: u16 = 0xabc;
const OWN: SocketAddrV6 = SocketAddrV6::new(Ipv6Addr::new(0xfd01, 0, 0, 0, 0, 0, 0, 2), 5555, 0, 0);
const PEER: SocketAddrV6 =
    SocketAddrV6::new(Ipv6Addr::new(0x2001, 0xdb8, 9, 0, 0, 0, 0, 9), 7400, 0, 0);

struct Router {
    programs: Programs,
    maps: Maps,
    prefix: Prefix,
}

fn prefix(length: u8) -> Prefix {
    Prefix::new("2001:db8:1::".parse().unwrap(), length).unwrap()
}

fn with_each_length(test: impl Fn(&mut Router) + Sync) {
    Sites::new(1, 1).unwrap().sites[0].router.enter(|| {
        for prefix in [48, 56, 64].map(prefix) {
            let (programs, mut maps) = Programs::load().unwrap();
            let find = |name, side| Interface {
                is_virtual: false,
                ..Interface::find(name, side).unwrap()
            };
            maps.set_site(prefix, &[find("lan0", Side::Inside), find("wan0", Side::Outside)])
                .unwrap();
            maps.add_host(HOST, OWN, prefix.network()).unwrap();
            test(&mut Router { programs, maps, prefix });
        }
    });
}

fn token() -> Token {
    Token((fastrand::u128(..) | 3 << 126).to_be_bytes())
}

impl Router {
    /// The source and destination that it passes with, under a checksum that is right.
    fn run(
        &self,
        side: Side,
        from: SocketAddr,
        to: SocketAddr,
        start: &[u8],
    ) -> Option<[SocketAddr; 2]> {
        self.run_whole(side, from, to, &[start, &[7; 40]].concat())
    }

    fn run_whole(
        &self,
        side: Side,
        from: SocketAddr,
        to: SocketAddr,
        payload: &[u8],
    ) -> Option<[SocketAddr; 2]> {
        let frame = udp_frame(from, to, payload);
        let mut out = vec![0; frame.len()];
        let options = TestRunOptions {
            data_in: Some(&frame),
            data_out: Some(&mut out),
            ..Default::default()
        };
        if self.programs.xdp(side).test_run(options).unwrap().return_value == XDP_DROP {
            return None;
        }
        let packet = SlicedPacket::from_ethernet(&out).unwrap();
        let (ip, Some(TransportSlice::Udp(udp))) =
            (packet.net.unwrap().ipv6_ref().unwrap().header().to_header(), packet.transport)
        else {
            panic!("it is no longer UDP");
        };
        assert_eq!(udp.checksum(), udp.to_header().calc_checksum_ipv6(&ip, udp.payload()).unwrap());
        Some([
            (ip.source_addr(), udp.source_port()).into(),
            (ip.destination_addr(), udp.destination_port()).into(),
        ])
    }

    fn grant(&self, token: &Token) -> SocketAddr {
        let suffix = self.maps.seal(self.prefix, HOST, PURPOSE_GRANT, fastrand::u32(..));
        self.prefix.join(suffix.bound_to(token, &self.maps.binding_key()))
    }

    fn reaches_host(&self, to: SocketAddr, start: &[u8]) -> bool {
        let passed = self.run(Side::Outside, PEER.into(), to, start);
        passed.inspect(|ends| assert_eq!(*ends, [PEER.into(), OWN.into()])).is_some()
    }

    fn count(&self, name: &str) -> u64 {
        self.maps.counters().unwrap().into_iter().find(|(it, _)| *it == name).unwrap().1
    }
}

#[test]
fn cipher_matches_its_vectors() {
    let key =
        mlt_address_key { rounds: bytemuck::cast(std::array::from_fn::<u8, 48, _>(|at| at as u8)) };
    // The vector for 7 bytes in SipHash's reference code.
    let output = siphash64(bytemuck::cast_ref(&key.rounds[0]), &[0, 1, 2, 3, 4, 5, 6]);
    assert_eq!(output, [0x37, 0xd1, 0x01, 0x8b, 0xf5, 0x00, 0x02, 0xab]);
    // Those of docs/protocol.md.
    for (length, expected) in [
        (64, "[2001:db8:1:0:d59f:5824:7786:d873]:34694"),
        (48, "[2001:db8:1:f032:22b8:1766:794b:946f]:47328"),
    ] {
        let suffix = cipher::seal(&key, prefix(length), HOST, PURPOSE_GRANT, 0x0123_4567);
        assert_eq!(prefix(length).join(suffix).to_string(), expected);
        assert!(include_str!("../../../docs/protocol.md").contains(expected));
    }
}

#[test]
fn kernel_makes_and_opens_the_same_addresses_as_rust() {
    with_each_length(|router| {
        let sealed = |purpose, serial| {
            router.prefix.join(router.maps.seal(router.prefix, HOST, purpose, serial))
        };
        let source =
            |start: &[u8]| router.run(Side::Inside, OWN.into(), PEER.into(), start).unwrap()[0];
        for serial in 0..2000 {
            let (token, id) = (token(), fastrand::u64(..) >> 3);
            assert_eq!(source(&token.0), sealed(PURPOSE_SOURCE, serial));
            assert!(router.reaches_host(router.grant(&token), &token.0));

            let (word, by_id) = (
                |kind: u64, id: u64| (kind << 61 | id).to_be_bytes(),
                sealed(PURPOSE_TUNNEL, id as u32),
            );
            let contact = (router.prefix.network(), 7400).into();
            assert_eq!(
                [0, 1, 2, 3, 4].map(|kind| source(&word(kind, id))),
                [by_id, contact, by_id, contact, contact]
            );
            let reaches = [0, 1, 2, 3, 4].map(|kind| router.reaches_host(by_id, &word(kind, id)));
            assert_eq!(reaches, [false, true, false, true, true]);
            // Or a server could try each contact address for its anonymous client.
            let reaches =
                [0, 1, 2, 3, 4, 6].map(|kind| router.reaches_host(contact, &word(kind, id)));
            assert_eq!(reaches, [true, false, true, false, false, false]);
            assert!(
                !router.reaches_host(by_id, &word(1, id ^ 1))
                    && !router.reaches_host(by_id, &token.0)
            );
        }
    });
}

#[test]
fn address_expires_at_the_second_change_of_key_and_with_its_host() {
    with_each_length(|router| {
        let token = token();
        let old = router.grant(&token);
        router.maps.rotate().unwrap();
        let newer = router.grant(&token);
        assert!(router.reaches_host(old, &token.0));
        router.maps.rotate().unwrap();
        assert!(!router.reaches_host(old, &token.0) && router.reaches_host(newer, &token.0));
        router.maps.remove_host(HOST, OWN, router.prefix.network()).unwrap();
        assert!(!router.reaches_host(newer, &token.0));
        assert_eq!(["dropped_invalid", "dropped_no_host"].map(|name| router.count(name)), [1, 1]);
    });
}

#[test]
fn every_bit_after_the_prefix_is_checked() {
    with_each_length(|router| {
        let (token, bits) = (token(), 128 + 16 - u64::from(router.prefix.length()));
        let SocketAddr::V6(real) = router.grant(&token) else { panic!("it is IPv6") };
        for bit in 0..bits as usize {
            let mut suffix = Suffix::of(*real.ip(), real.port());
            suffix.0[11 - bit / 8] ^= 1 << (bit % 8);
            assert!(!router.reaches_host(router.prefix.join(suffix), &token.0), "bit {bit}");
        }
        assert_eq!(router.count("dropped_invalid"), bits);
    });
}

#[test]
fn trailer_becomes_the_destination_after_any_length() {
    with_each_length(|router| {
        for len in 16..1500 {
            let (token, suffix) =
                (token(), Suffix::of(fastrand::u128(..).into(), fastrand::u16(1..)));
            let send = |to: Ipv6Addr, suffix: Suffix| {
                let payload = [&token.0[..], &vec![7; len - 16], &suffix.0].concat();
                router.run_whole(Side::Inside, OWN.into(), (to, TRAILER_PORT).into(), &payload)
            };
            let far = Prefix::new("2001:db8:9::".parse().unwrap(), 48).unwrap();
            match (len, send(*PEER.ip(), suffix)) {
                (..32, passed) => assert_eq!(passed, None),
                (..=1452, Some([from, to])) => {
                    assert!(router.prefix.contains(from.ip()) && to == far.join(suffix))
                }
                // The kernel will tell the host that it is too big.
                (_, passed) => assert!(len > 1452 && passed.unwrap()[0] == OWN.into()),
            }
            let SocketAddr::V6(neighbour) = router.grant(&token) else { panic!("it is IPv6") };
            let passed =
                send(router.prefix.network(), Suffix::of(*neighbour.ip(), neighbour.port()));
            assert!(len < 32 || passed.unwrap()[1] == OWN.into());
        }
    });
}
