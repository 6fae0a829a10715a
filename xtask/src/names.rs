//! A directory with many names: its memory, and how fast it registers and answers.

use crate::bench::pinned;
use crate::table::{self, figure, percentile};
use anyhow::{Context, Result, ensure};
use minimalt_directory::authority::{self, DAY};
use minimalt_directory::{Answer, Date, Name, Question, SERVICE, ServiceRecord};
use minimalt_lab::{Daemon, Datapath, Lab, Offloads, PORT, SERVER};
use minimalt_proto::wire::boxing::Version;
use minimalt_proto::{HostKeys, Identity, Time};
use minimalt_runtime::keyfile;
use minimalt_sodium::{Secret, SigningKey};
use std::io::Read;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

const AT_ONCE: usize = 64;
const ROUNDS: usize = 5;

#[derive(clap::Args)]
pub struct Options {
    #[arg(long, default_value_t = 100_000, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    names: u32,
}

/// Each name has its own certificate and record. They share an identity, so one daemon registers all.
fn records(ca: &SigningKey, host: &SigningKey, count: u32) -> Result<Vec<(Name, Arc<[u8]>)>> {
    let (today, interval) = (Date::now(), Duration::from_secs(300));
    let wall = Duration::from_secs(today.0);
    let keys =
        HostKeys::new(host.clone(), &Version::ALL, interval, Secret::random(), Time::ZERO, wall);
    let record = |index| {
        let name: Name = format!("host-{index}.example.org").parse()?;
        let certificate =
            authority::sign(ca, name.clone(), Identity::of(host), today, Date(today.0 + DAY))?;
        Ok((
            name,
            ServiceRecord::sign(
                &certificate,
                keys.signed_record(),
                &minimalt_proto::Target::new(certificate.identity, vec![(SERVER, PORT).into()]),
                host,
            )
            .into(),
        ))
    };
    (0..count).map(record).collect()
}

fn read_answer(mut stream: UnixStream) -> Result<Answer> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes)?;
    let frames = bytes.splitn(2, |byte| *byte == b'\n').nth(1).unwrap_or_default();
    // A message, and then the end.
    let (header, rest) = frames
        .split_first_chunk::<7>()
        .with_context(|| String::from_utf8_lossy(&bytes).into_owned())?;
    Ok(Answer::parse(
        u16::from_be_bytes([header[1], header[2]]),
        &rest[..rest.len().saturating_sub(7)],
    ))
}

/// Checks every answer, and returns how many came each second.
fn ask_all(
    client: &Daemon,
    line: &str,
    calls: impl ExactSizeIterator<Item = (Question, Answer)>,
) -> Result<f64> {
    let (started, count) = (Instant::now(), calls.len());
    let mut waiting = std::collections::VecDeque::new();
    let finish = |(stream, expected): (UnixStream, Answer)| {
        let answer = read_answer(stream)?;
        ensure!(answer == expected, "the directory answered {answer:?}");
        Ok(())
    };
    for (question, expected) in calls {
        let (function, payload) = question.encode();
        let header =
            [&[0][..], &function.to_be_bytes(), &(payload.len() as u32).to_be_bytes()].concat();
        waiting.push_back((
            client.api([line.as_bytes(), &header, &payload, &[1, 0, 0, 0, 0, 0, 0]].concat())?,
            expected,
        ));
        if waiting.len() == AT_ONCE {
            waiting.drain(..AT_ONCE / 2).try_for_each(finish)?;
        }
    }
    waiting.into_iter().try_for_each(finish)?;
    Ok(count as f64 / started.elapsed().as_secs_f64())
}

pub fn run(binary: &Path, options: &Options) -> Result<()> {
    let lab = pinned(Lab::direct(Offloads::Wire, 1)?)?;
    let (ca, host) =
        (SigningKey::from_seed(Secret::random()), keyfile::create(&lab.path("host.key"))?);
    std::fs::write(lab.path("ca.pem"), authority::root(&ca, Date::now())?)?;
    eprintln!("issuing {} certificates", options.names);
    let records = records(&ca, &host, options.names)?;
    let datapath = Datapath::Xdp.config();
    let directory = Daemon::server(
        &lab,
        binary,
        &format!("roles = ['directory']\ntrust = ['ca.pem']\ndns.resolvers = []\n{datapath}"),
    )?;
    let client = Daemon::client(
        &lab,
        binary,
        &format!("{datapath}[user.host]\nkey = 'host.key'\nuids = [0]"),
    )?;
    let line = format!("CONNECT {} {SERVICE} mode=framed", directory.host());
    let empty = directory.process.memory();
    let (registering, lookups, cpu) = lab.client.enter(|| {
        eprintln!("registering");
        let registrations =
            records.iter().map(|(_, record)| (Question::GiveCert(record.clone()), Answer::Ok));
        let registering = ask_all(&client, &format!("{line} user=host\n"), registrations)?;
        eprintln!("looking up");
        let lookup = |_| {
            let (name, record) = &records[fastrand::usize(..records.len())];
            (Question::RequestCert(name.clone()), Answer::GiveCert(record.clone()))
        };
        let before = directory.process.cpu_time();
        let rates = (0..ROUNDS)
            .map(|_| ask_all(&client, &format!("{line}\n"), (0..options.names).map(lookup)));
        anyhow::Ok((
            registering,
            rates.collect::<Result<Vec<_>>>()?,
            directory.process.cpu_time() - before,
        ))
    })?;
    let held = directory.count("names/directory/registered");
    ensure!(held == u64::from(options.names), "the directory holds {held} names");
    let rows = [
        ("Names held", held as f64),
        ("Resident memory when empty, in MB", empty as f64 / 1e6),
        ("Resident memory at the end, in MB", directory.process.memory() as f64 / 1e6),
        ("Registrations a second", registering),
        ("Lookups a second", percentile(&lookups, 0.5)),
        (
            "The directory's CPU for a lookup, in µs",
            cpu.as_secs_f64() * 1e6 / (ROUNDS as f64 * held as f64),
        ),
    ];
    let rows = rows.map(|(name, value)| vec![name.into(), figure(value)]);
    table::print(&[&[vec![String::new(), "Directory".into()]], &rows[..]].concat());
    Ok(())
}
