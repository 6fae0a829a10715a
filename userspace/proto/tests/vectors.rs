//! Pins the wire format to `tests/vectors.txt`. A change that alters that file breaks compatibility.

use data_encoding::HEXLOWER;
use minimalt_proto::wire::address;
use minimalt_proto::wire::boxing::Version;
use minimalt_proto::wire::codec::Writer;
use minimalt_proto::wire::frame::{Ack, Announcement, EcnCounts, Fragment, Frame, KeyShare};
use minimalt_proto::wire::header::*;
use minimalt_proto::wire::probe::{Answer, Question, Verdict};
use minimalt_proto::wire::puzzle::Solution;
use minimalt_proto::wire::record::{FreshRecord, Record};
use minimalt_proto::wire::rpc::{Create, RpcHeader};
use minimalt_proto::wire::schedule::{ChainKey, Mix, Transcript, authenticator};
use minimalt_proto::wire::token::{TokenContent, TokenKey, TunnelIndex};
use minimalt_proto::*;
use minimalt_sodium::{Secret, SigningKey, agree, agreement_key, public_key, xwing};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

const FILE: &str = include_str!("../../../tests/vectors.txt");
const SOURCE: &str = "192.0.2.7:5000";

fn secret(byte: u8) -> Secret {
    Secret::filled_by(|bytes| bytes.fill(byte))
}

fn written(write: impl FnOnce(&mut Writer)) -> Vec<u8> {
    let mut buffer = vec![0; 1200];
    let mut out = Writer::new(&mut buffer);
    write(&mut out);
    let len = out.written();
    buffer[..len].to_vec()
}

fn compute() -> Vec<(String, Vec<u8>)> {
    let mut vectors = Vec::new();
    let mut add = |name: &str, bytes: &[u8]| vectors.push((name.to_owned(), bytes.to_vec()));
    let (host, user) = (SigningKey::from_seed(secret(1)), SigningKey::from_seed(secret(4)));
    let (server, ephemeral, client) =
        (Identity::of(&host), public_key(&secret(2)), ClientKey(public_key(&secret(3))));
    let (id, knock) = (TunnelId::of(&client), KnockKey::of(&server));
    let record = Record {
        identity: server,
        ephemeral,
        slot: 0,
        versions: 3,
        min_first_packet: 1200,
        not_before: 1_800_000_000,
        not_after: 1_800_000_525,
        one_time_ids: false,
        one_time_addresses: false,
        post_quantum: PostQuantum::Off,
    };
    let offering = Record { one_time_ids: true, ..record.clone() }.sign(&host);
    let requiring = Record { post_quantum: PostQuantum::Require, ..record.clone() }.sign(&host);
    let record = record.sign(&host);
    let solution = Solution::for_sender(&[6; 16], id, SOURCE.parse().unwrap(), 12, 123_456);
    add("server_identity", &server.0);
    add("user_identity", user.public());
    add("ephemeral_key", &ephemeral);
    add("client_key", &client.0);
    add("tunnel_id", &id.bits().to_be_bytes());
    add("knock_key", &knock.0);
    add("record", &record);
    add("puzzle_r", &solution.secret);
    add("puzzle_packet", &solution.puzzle().to_packet(id));

    let packet = |version: Version,
                  key: &Secret,
                  kind: Kind,
                  nonce,
                  first: Option<FirstFields>,
                  text: &[u8]| {
        let len = if first.is_some() {
            1200
        } else {
            kind.header_len() + text.len() + version.trailer_len()
        };
        let mut packet = vec![0; len];
        Header { kind, id, nonce }.write(&mut packet);
        first.into_iter().for_each(|fields| fields.write(&mut packet, &knock));
        packet[kind.header_len()..][..text.len()].copy_from_slice(text);
        version.seal(key, &mut packet, kind.header_len());
        packet
    };
    let announcement = Announcement { generation: 1, key: ClientKey(public_key(&secret(5))) };
    let frames = written(|out| {
        out.varint(70);
        Ack::write(out, Duration::from_micros(1000), [300..310, 0..298].into_iter());
        for frame in [
            Frame::Ping,
            Frame::Data { connection: 1, offset: 20_000, bytes: b"abc", end: false },
            Frame::Reset { connection: 2, code: ResetCode::Busy },
            Frame::Window { connection: 1, limit: 1 << 32, epochs: Default::default() },
            Frame::Credit { highest: 4096 },
            Frame::Puzzle(solution.puzzle()),
            Frame::Solution(solution.secret),
            Frame::NextTid(announcement),
            Frame::RekeyNow { generation: 0 },
            Frame::Goodbye { highest_seen: 2 },
        ] {
            frame.write(out);
        }
    });
    add("every_frame", &frames);

    let first_chain = |version| {
        ChainKey::first(
            &agree(&secret(3), &ephemeral).unwrap(),
            &client,
            &ephemeral,
            &server,
            version,
        )
    };
    for version in Version::ALL {
        let mut add = |name: &str, bytes: &[u8]| add(&format!("v{}_{name}", version as u8), bytes);
        let (chain, service) = (first_chain(version), "echo".parse().unwrap());
        let session = chain.session().connection(1);
        let shared = agree(user.agreement_secret(), &agreement_key(&server.0).unwrap()).unwrap();
        let proof = authenticator(&shared, &Identity::of(&user), &server, &session, &service);
        let create = Create { service, user: Some((Identity::of(&user), proof)) }.encode();
        let stream =
            [&create[..], &RpcHeader { control: false, function: 7, len: 5 }.encode(), b"hello"]
                .concat();
        let text = written(|out| {
            Frame::Data { connection: 1, offset: 0, bytes: &stream, end: true }.write(out.varint(0))
        });
        let fields = FirstFields { version: version as u8, slot: 0, key: client, solution: None };
        add("chain_0", chain.0.expose());
        add("chain_1", chain.next().0.expose());
        add("client_to_server", chain.client_key().expose());
        add("server_to_client", chain.server_key().expose());
        add("handle", &chain.handle().0);
        add("tunnel_session", &chain.session().0);
        add("session_id", &session.0);
        add("authenticator", &proof);
        add("first_plaintext", &text);
        add(
            "first_packet",
            &packet(version, &chain.client_key(), Kind::First, 0, Some(fields), &text),
        );
        add(
            "short_packet",
            &packet(version, &chain.server_key(), Kind::ToClient, 9, None, &frames),
        );
    }

    let chain = ChainKey::for_probe(
        &agree(&secret(3), &agreement_key(&server.0).unwrap()).unwrap(),
        &client,
        &server,
    );
    let handle = first_chain(Version::Salsa).handle();
    let question = Question {
        handle,
        first_id: id,
        ephemeral,
        generation: 1,
        abandon: true,
        announcement: Some(announcement),
    };
    let question = written(|out| question.write(out));
    let record = FreshRecord { remaining: Duration::from_secs(500), signed: &record };
    let answer = |verdict| written(|out| Answer { record, verdict: Some(verdict) }.write(out));
    let gone = answer(Verdict::Gone { quiet: Duration::from_secs(2), full: false });
    let fields =
        FirstFields { version: 0, slot: LONG_TERM_SLOT, key: client, solution: Some(solution) };
    add("probe_chain", chain.0.expose());
    add("probe_plaintext", &question);
    add(
        "probe_packet",
        &packet(Version::Salsa, &chain.client_key(), Kind::First, 1, Some(fields), &question),
    );
    add("answer_unopened", &answer(Verdict::Unopened));
    add("answer_alive", &answer(Verdict::Alive { floor: 1, accepted: 1 }));
    add("answer_gone", &gone);
    add(
        "answer_packet",
        &packet(Version::Salsa, &chain.server_key(), Kind::Answer, 0, None, &gone),
    );

    let token = TokenKey { tag: [7; 16], mask: [8; 16] }
        .seal(TokenContent { tunnel: TunnelIndex(9), counter: 70 });
    let frames = written(|out| {
        Frame::WantTokens { up_to: 134, urgent: false }.write(out.varint(71));
        Frame::Tokens { first: 70, tokens: &[token.0] }.write(out);
        let fragment = Fragment { number: 5, function: 7, len: 2000, offset: 1997 };
        Frame::Datagram { connection: 1, fragment, bytes: b"abc" }.write(out);
    });
    let mut by_token = [&token.0[..], &[0; 16], &frames].concat();
    Version::Salsa.seal(&first_chain(Version::Salsa).server_key(), &mut by_token, 32);
    add("record_with_one_time_ids", &offering);
    add("token", &token.0);
    add("token_and_datagram_frames", &frames);
    add("v0_token_packet", &by_token);
    add("max_packet_frame", &written(|out| Frame::MaxPacket { len: 8973 }.write(out)));
    let addresses = [address::encode(SOURCE.parse().unwrap())];
    add("addresses_frame", &written(|out| Frame::Addresses(&addresses).write(out)));
    let punch =
        Frame::Punch { probe: TunnelId::from_bits(7), is_first: true, addresses: &addresses };
    add("punch_frame", &written(|out| punch.write(out)));
    add(
        "ecn_counts_frame",
        &written(|out| Frame::EcnCounts(EcnCounts { ect0: 1000, ce: 3 }).write(out)),
    );

    let (public_key, chain) = (&xwing::public_key(&secret(9)), first_chain(Version::Salsa));
    let (ciphertext, shared) = &xwing::encapsulate(public_key, |seed| seed.fill(10)).unwrap();
    let first = Transcript { server, session: chain.session(), number: 1, public_key, ciphertext };
    let mix = Mix::after(None, shared, &first);
    let share = KeyShare { exchange: 1, is_second_half: true, bytes: &ciphertext[560..] };
    add("record_requiring_post_quantum", &requiring);
    add("xwing_public_key", public_key);
    add("xwing_ciphertext", ciphertext);
    add("xwing_shared", shared.expose());
    add("key_share_frame", &written(|out| Frame::KeyShare(share).write(out)));
    add("v0_mix_1", mix.0.expose());
    add("v0_mix_2", Mix::after(Some(&mix), shared, &Transcript { number: 2, ..first }).0.expose());
    add("v0_mixed_client_to_server_1", chain.next().mixed(&mix).client_key().expose());
    vectors
}

fn stored() -> Vec<(String, Vec<u8>)> {
    let entries = FILE
        .lines()
        .filter(|line| !line.starts_with('#'))
        .filter_map(|line| line.split_once(" = "));
    entries.map(|(name, hex)| (name.into(), HEXLOWER.decode(hex.as_bytes()).unwrap())).collect()
}

#[test]
fn encoders_and_key_schedule_give_the_stored_vectors() {
    let text = |vectors: Vec<(String, Vec<u8>)>| -> String {
        vectors
            .iter()
            .map(|(name, bytes)| format!("{name} = {}\n", HEXLOWER.encode(bytes)))
            .collect()
    };
    assert!(compute() == stored(), "the code now gives:\n{}", text(compute()));
}

struct Fixed(Arc<HostKeys>);

impl Platform for Fixed {
    fn fill_random(&mut self, bytes: &mut [u8]) {
        bytes.fill(3);
    }
    fn host_keys(&self) -> Option<Arc<HostKeys>> {
        Some(self.0.clone())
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

#[test]
fn server_delivers_the_request_in_each_stored_first_packet() {
    let vector = |name: String| stored().into_iter().find(|(stored, _)| *stored == name).unwrap().1;
    for version in [0, 1] {
        let (host, interval) = (SigningKey::from_seed(secret(1)), Duration::from_secs(300));
        let keys =
            HostKeys::new(host, &Version::ALL, interval, secret(2), Time::ZERO, Duration::ZERO);
        let mut server =
            Endpoint::new(Config::default(), Box::new(Fixed(Arc::new(keys))), Time::ZERO);
        let path = Path::udp([192, 0, 2, 1].into(), SOURCE.parse().unwrap());
        server.receive(path.into(), &mut vector(format!("v{version}_first_packet")));

        let Some(Event::Incoming(incoming)) = server.next_event() else { panic!("no connection") };
        assert_eq!(incoming.user.unwrap().0[..], vector("user_identity".into()));
        assert_eq!(incoming.session.0[..], vector(format!("v{version}_session_id")));
        server.accept(incoming.connection);
        let mut request = Vec::new();
        let delivery = server.deliver(incoming.connection, Framing::Framed, |slices| {
            std::io::Write::write_vectored(&mut request, slices).unwrap()
        });
        assert_eq!((delivery, &request[..]), (Delivery::End, &b"\0\0\x07\0\0\0\x05hello"[..]));
    }
}
