//! The transports that an application links, which `xtask/peers` runs at both ends.

use super::Bench;
use super::driver::Driver;
use anyhow::{Context, Result, ensure};
use minimalt_lab::{INTERFACE, Lab, Namespace, Process, SERVER, output, wait_for};
use minimalt_workload::{Sample, Workload};
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::time::Duration;

const PORT: u16 = 9100;
/// A burst may use up the tickets, and a full handshake then makes another.
const LEAST_RESUMED: f64 = 0.98;

/// A self-signed P-256 certificate, so that a client has the shortest chain to check.
pub fn make_certificate(lab: &Lab) -> Result<()> {
    if lab.path("cert.pem").exists() {
        return Ok(());
    }
    let arguments = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 \
        -subj /CN=bench.test -addext subjectAltName=DNS:bench.test \
        -addext basicConstraints=critical,CA:FALSE -keyout key.pem -out cert.pem";
    output(Command::new("openssl").args(arguments.split_whitespace()).current_dir(lab.path("")))
        .map(drop)
}

struct Library {
    load: Child,
    orders: ChildStdin,
    answers: BufReader<ChildStdout>,
    server: Process,
    resume: bool,
}

/// `options` are those of `xtask/peers`.
pub(super) fn start(
    bench: &Bench,
    lab: &Lab,
    protocol: &str,
    options: &str,
) -> Result<Box<dyn Driver>> {
    make_certificate(lab)?;
    let (resume, log) = (options == "resumed", lab.path(&format!("{protocol}-{options}.log")));
    let mtu = lab.client.run(&format!("ip -o link show {INTERFACE} | grep -Po 'mtu \\K[0-9]+'"))?;
    let options = format!("{options},mtu={}", mtu.trim());
    let address = format!("{SERVER}:{}", PORT + u16::from(resume));
    let end = |namespace: &Namespace, role| {
        let mut command = namespace.command(bench.peers);
        command.args([role, protocol, &options, &address]).arg(lab.path(""));
        command
    };
    let mut server = Process::spawn(&mut end(&lab.server, "serve"), &log)?;
    wait_for("a peer's server", || server.has_exited() || server.log().contains("listening"))?;
    ensure!(!server.has_exited(), "the server exited: {}", server.log());
    let mut load = end(&lab.client, "load").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let (orders, answers) = load.stdin.take().zip(load.stdout.take()).expect("both are piped");
    let mut library = Library { load, orders, answers: BufReader::new(answers), server, resume };
    ensure!(library.answers.read_line(&mut String::new())? > 0, "the load does not start");
    Ok(Box::new(library))
}

impl Library {
    /// With the numbers of full and resumed handshakes.
    fn ask(&mut self, workload: Workload, span: Duration) -> Result<(Sample, f64, f64)> {
        writeln!(self.orders, "{} {}", workload.name(), span.as_secs_f64())?;
        let mut line = String::new();
        self.answers.read_line(&mut line)?;
        let mut words = line.splitn(3, ' ');
        let mut next = || words.next().filter(|word| !word.is_empty()).context("the load failed");
        let (full, resumed) = (next()?.parse()?, next()?.parse()?);
        Ok((next()?.parse()?, full, resumed))
    }
}

impl Driver for Library {
    fn measure(&mut self, workload: Workload, span: Duration) -> Result<Sample> {
        let (sample, full, resumed) = self.ask(workload, span)?;
        let as_named =
            if self.resume { resumed >= LEAST_RESUMED * sample.count } else { resumed == 0.0 };
        ensure!(as_named, "{full} handshakes were full and {resumed} resumed");
        Ok(sample)
    }

    fn warm_up(&mut self, workload: Workload, span: Duration) -> Result<()> {
        self.ask(workload, span).map(drop)
    }

    fn processes(&self) -> Vec<u32> {
        vec![self.load.id(), self.server.id()]
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        let _ = self.load.kill();
        let _ = self.load.wait();
    }
}
