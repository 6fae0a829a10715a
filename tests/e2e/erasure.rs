//! Seizes both daemons, and tries everything in their memory against recorded traffic.

use crate::support::*;
use minimalt_lab::{Captured, Daemon, Datapath, Lab, Signal, wait_for};
use minimalt_proto::wire::boxing::Version;
use minimalt_proto::wire::header::{Header, Kind, SHORT_HEADER};
use minimalt_proto::wire::schedule::ChainKey;
use minimalt_sodium::{Secret, public_key};
use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::FileExt;
use std::time::Duration;

const INTERVAL: Duration = Duration::from_secs(3);
const PAGE: usize = 4096;

/// Every writable page that is not blank, packet frames and stacks included.
fn dump(daemon: &Daemon) -> Vec<u8> {
    let folder = format!("/proc/{}", daemon.process.id());
    let (memory, mut dump, mut page) =
        (File::open(format!("{folder}/mem")).unwrap(), Vec::new(), [0; PAGE]);
    for mapping in fs::read_to_string(format!("{folder}/maps"))
        .unwrap()
        .lines()
        .filter(|line| line.contains(" rw"))
    {
        let (start, end) = mapping.split(' ').next().unwrap().split_once('-').unwrap();
        let [start, end] = [start, end].map(|hex| u64::from_str_radix(hex, 16).unwrap());
        for address in (start..end).step_by(PAGE) {
            if memory.read_exact_at(&mut page, address).is_ok() && page != [0; PAGE] {
                dump.extend(page);
            }
        }
    }
    dump
}

fn seize(pair: &mut Pair) -> [Vec<u8>; 2] {
    [&mut pair.client, &mut pair.server]
        .into_iter()
        .for_each(|daemon| daemon.process.signal(Signal::SIGSTOP));
    let dumps = [&pair.client, &pair.server].map(dump);
    [&mut pair.client, &mut pair.server]
        .into_iter()
        .for_each(|daemon| daemon.process.signal(Signal::SIGCONT));
    dumps
}

/// Whether `works` holds for any 32 bytes that look random.
fn any_key(dump: &[u8], alignment: usize, works: impl Fn(&Secret) -> bool) -> bool {
    let mut candidates = dump
        .windows(32)
        .step_by(alignment)
        .filter(|bytes| bytes.iter().filter(|byte| **byte == 0).count() < 6);
    candidates.any(|bytes| works(&Secret::filled_by(|secret| secret.copy_from_slice(bytes))))
}

/// As the packet's own key, or as the chain key that it came from.
fn opens(dump: &[u8], packet: &Captured, version: Version) -> bool {
    let works = |key: &Secret| version.open(key, &mut packet.payload.clone(), SHORT_HEADER).is_ok();
    let from_chain = if packet.to_server { ChainKey::client_key } else { ChainKey::server_key };
    any_key(dump, 1, works)
        || any_key(dump, 8, |chain| works(&from_chain(&ChainKey(chain.clone()))))
}

#[test]
fn old_keys_and_plaintext_are_gone_after_the_erasure_window() {
    let config = format!("rekey_interval = '{INTERVAL:?}'\nephemeral_interval = '{INTERVAL:?}'");
    let mut pair = Pair::start(Lab::routed(1).unwrap(), Datapath::Xdp, &config, &config);
    pair.lab.hop().start_capture();
    let marker = random_bytes(24);
    let text = marker.repeat(2000);
    let mut stream = pair.connect("echo", &text[..2400]);
    stream.write_all(&text[2400..]).unwrap();
    expect_ok(&mut stream);
    stream.read_exact(&mut text.clone()).unwrap();
    let record =
        expect_ok(&mut pair.client.api(format!("LOOKUP {}\n", pair.server.host())).unwrap());
    let ephemeral = data_encoding::HEXLOWER.decode(field(&record, "ephemeral").as_bytes()).unwrap();
    let version = Version::from_wire(pair.client.count("tunnels/0/box_version") as u8).unwrap();

    wait_for("the mix", || pair.server.status()["tunnels"][0]["post_quantum"] == true).unwrap();
    check_still_echoes(&stream);
    let early = seize(&mut pair);
    let capture = pair.lab.hop().captured();
    let generation = pair.server.count("tunnels/0/generation");
    let small = |kind| {
        capture.iter().filter(move |p| {
            Header::parse(&p.payload).unwrap().kind == kind && p.payload.len() < 300
        })
    };
    let recorded: Vec<_> = small(Kind::ToServer).chain(small(Kind::ToClient)).collect();
    // One packet for each key that was used.
    let by_key: std::collections::HashMap<_, _> =
        recorded.into_iter().map(|p| (Header::parse(&p.payload).unwrap().gate_key(), p)).collect();

    std::thread::sleep(2 * INTERVAL + Duration::from_secs(1));
    wait_for("a rekey", || pair.server.count("tunnels/0/generation") > generation).unwrap();
    check_still_echoes(&stream);
    let late = seize(&mut pair);

    let holds_ephemeral =
        |dump: &[u8]| any_key(dump, 16, |secret| public_key(secret) == ephemeral[..]);
    assert!(holds_ephemeral(&early[1]), "the search is blind");
    assert!(!holds_ephemeral(&late[1]));
    for (early, late) in early.iter().zip(&late) {
        assert!(by_key.values().any(|packet| opens(early, packet, version)), "the search is blind");
        assert!(!by_key.values().any(|packet| opens(late, packet, version)));
        assert!(!contains(late, &marker));
    }
}

#[test]
fn secrets_are_kept_out_of_swap_and_core_dumps() {
    let pair = Pair::direct(Datapath::Xdp);
    pair.check_echo();
    assert_eq!(pair.server.status()["secrets_locked"], true);
    let mappings = fs::read_to_string(format!("/proc/{}/smaps", pair.server.process.id())).unwrap();
    assert!(
        mappings.lines().any(|line| line.starts_with("VmFlags")
            && line.contains(" lo")
            && line.contains(" dd"))
    );
}
