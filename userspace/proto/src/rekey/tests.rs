use super::*;
use crate::handles::TunnelKey;
use crate::wire::header::SHORT_HEADER;
use crate::{HostKeys, Platform};
use std::net::IpAddr;
use std::sync::Arc;

const ERASE_AT: Time = Time::from_nanos(1000);

struct Anywhere;

impl Platform for Anywhere {
    fn fill_random(&mut self, bytes: &mut [u8]) {
        minimalt_sodium::fill_random(bytes);
    }

    fn host_keys(&self) -> Option<Arc<HostKeys>> {
        None
    }

    fn source_for(&mut self, _: SocketAddr) -> Option<IpAddr> {
        None
    }

    fn port(&self) -> u16 {
        0
    }

    fn claim(&mut self, _: GateKey, _: SocketAddr) -> bool {
        true
    }

    fn update(&mut self, _: GateKey, _: SocketAddr, _: bool) {}

    fn release(&mut self, _: GateKey) {}
}

/// Both ends of one tunnel, on one host.
struct Ends {
    host: Host,
    client: KeyChain,
    server: KeyChain,
}

impl Ends {
    fn with_announced(count: usize) -> Self {
        let mut host = Host::new(Box::new(Anywhere), 0);
        let (first, key) = (ChainKey(Secret::random()), host.key_pair().1);
        let (owner, peer) = (Owner::Tunnel(TunnelKey::default()), ([10, 0, 0, 1], 9).into());
        let [mut client, mut server] = [Role::Client, Role::Server].map(|role| {
            host.claim(TunnelId::of(&key).at(role), owner, peer);
            let (version, chain) = (Version::Salsa, first.clone());
            let first = FirstKeys { role, version, chain, client_key: key, erase_at: ERASE_AT };
            KeyChain::new(&first, Time::ZERO)
        });
        for index in 0..count {
            assert!(client.announce(&mut host, owner, peer));
            assert!(server.hold(
                &mut host,
                client.announced[index].announcement,
                ERASE_AT,
                owner,
                peer
            ));
            client.announced[index].progress = Progress::Accepted;
        }
        Self { host, client, server }
    }
}

fn seal(chain: &KeyChain) -> (TunnelId, [u8; 64]) {
    let (current, mut packet) = (chain.current.as_ref().unwrap(), [7; 64]);
    chain.version.seal(&current.send, &mut packet, SHORT_HEADER);
    (current.id, packet)
}

fn open(
    chain: &mut KeyChain,
    host: &mut Host,
    (id, mut packet): (TunnelId, [u8; 64]),
) -> Option<OpenedBy> {
    chain.open(host, Time::ZERO, id, SHORT_HEADER, &mut packet).map(|(_, by)| by)
}

#[test]
fn each_end_erases_a_generation_once_the_other_has_used_the_next() {
    let Ends { mut host, mut client, mut server } = Ends::with_announced(1);
    let (old_request, old_answer) = (seal(&client), seal(&server));
    assert!(client.advance(&mut host, Time::ZERO, ERASE_AT));
    assert_eq!(open(&mut client, &mut host, old_answer), Some(OpenedBy::Previous));
    assert_eq!(open(&mut server, &mut host, seal(&client)), Some(OpenedBy::Announced));
    assert_eq!(open(&mut server, &mut host, old_request), None);
    assert_eq!(open(&mut client, &mut host, seal(&server)), Some(OpenedBy::Current));
    assert_eq!(open(&mut client, &mut host, old_answer), None);
    assert!(
        [Role::Client, Role::Server].map(|role| host.owner(old_answer.0.at(role))) == [None; 2]
    );
    assert!(!client.advance(&mut host, Time::ZERO, ERASE_AT));
}

#[test]
fn server_follows_past_a_generation_that_it_never_heard_but_not_a_forgery() {
    let Ends { mut host, mut client, mut server } = Ends::with_announced(2);
    client.advance(&mut host, Time::ZERO, ERASE_AT);
    let skipped = seal(&client);
    client.advance(&mut host, Time::ZERO, ERASE_AT);
    assert_eq!(open(&mut server, &mut host, (seal(&client).0, [0; 64])), None);
    assert_eq!(server.earliest(), 0);
    assert_eq!(open(&mut server, &mut host, seal(&client)), Some(OpenedBy::Announced));
    assert_eq!((server.earliest(), open(&mut server, &mut host, skipped)), (2, None));
}

#[test]
fn silent_server_erases_even_the_generations_that_were_only_announced() {
    let Ends { mut host, mut client, mut server } = Ends::with_announced(2);
    client.advance(&mut host, Time::ZERO, ERASE_AT);
    server.erase_expired(&mut host, server.deadline());
    assert_eq!((server.ids().count(), server.earliest()), (0, 3));
    assert_eq!(open(&mut server, &mut host, seal(&client)), None);
}
