//! The new daemon's side. Nothing here waits asynchronously, so no other task runs meanwhile.

use super::snapshot::{Received, Restored};
use crate::config::Config;
use crate::control::messages::{Fixed, Offer, Progress, Surroundings, Verdict};
use crate::control::requests::Requests;
use crate::control::workers::Paused;
use crate::proxy::Prepared;
use anyhow::{Context, Result, anyhow, bail, ensure};
use minimalt_api::ApiCommand;
use minimalt_io::handover::{Channel, Descriptor};
use minimalt_io::{BoundSockets, Datapath, now};
use minimalt_proto::snapshot::FORMAT;
use minimalt_rpc::{Code, Fields, MAX_LINE};
use minimalt_xdp::XdpHandle;
use nix::net::if_::if_nametoindex;
use socket2::Socket;
use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::time::Duration;

/// The old daemon may first have to finish a reload, or wait for another successor.
const TIMEOUT: Duration = Duration::from_secs(90);
const RESTART: &str = "restart it instead, which ends its connections";

/// The daemon that owns the API socket.
pub(crate) struct Predecessor {
    channel: Channel,
    verdict: Channel,
    has_gate: bool,
    udp_sockets: Vec<Descriptor>,
    router_links: BTreeMap<u32, Descriptor>,
    pub listeners: BTreeMap<String, Descriptor<Socket>>,
}

/// Reads no further than the line, since descriptors follow it.
fn ask(mut stream: &UnixStream) -> Result<Fields> {
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.write_all(ApiCommand::TakeOver.encode()?.as_bytes())?;
    let (mut line, mut byte) = (Vec::new(), [0]);
    while byte != *b"\n" && line.len() < MAX_LINE {
        stream.read_exact(&mut byte).context("it gave no answer")?;
        line.extend(byte);
    }
    match Fields::parse(&String::from_utf8_lossy(&line)) {
        Err(refusal) if refusal.code == Code::BadRequest => {
            bail!("it is of a release that cannot hand over\n  fix: {RESTART}")
        }
        other => Ok(other?),
    }
}

fn check_surroundings(theirs: &Surroundings, before: &Surroundings) -> Result<()> {
    ensure!(
        theirs.network_namespace == before.network_namespace,
        "it runs in another network namespace\n  fix: start this one there too"
    );
    // Deadlines are readings of that clock.
    ensure!(
        (before.now..=now()).contains(&theirs.now),
        "it runs in another time namespace\n  fix: {RESTART}"
    );
    ensure!(
        !theirs.is_systemd_service || theirs.control_group == before.control_group,
        "it is a systemd service, which would end with it\n  fix: install the new binary, and run `systemctl reload minimalt`"
    );
    Ok(())
}

impl Predecessor {
    /// `None` if no daemon runs. `is_named` says whether the command line named the configuration.
    pub fn find(config: &Config, is_named: bool) -> Result<Option<Self>> {
        let stream = match UnixStream::connect(&config.socket) {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) =>
            {
                return Ok(None);
            }
            other => other?,
        };
        let own = Surroundings::own();
        let format = ask(&stream)?.get("format").and_then(|format| format.parse::<u32>().ok());
        ensure!(
            format.is_some_and(|format| (0..=FORMAT).contains(&format)),
            "it is newer, and its snapshot has a format that this minimalt does not read\n  fix: {RESTART}"
        );
        let channel = Channel::new(stream, TIMEOUT)?;
        let offer: Offer = channel.receive()?.decode()?;
        if let Some(path) =
            offer.config.as_ref().filter(|_| !is_named && offer.config != config.path)
        {
            bail!("it reads {path:?}\n  fix: name that file, or another, with --config");
        }
        check_surroundings(&offer.surroundings, &own)?;
        offer.fixed.check_same(&Fixed::of(config))?;
        let wanted = config.xdp.gated();
        ensure!(
            !offer.has_gate
                || wanted.is_empty()
                || wanted.iter().any(|name| if_nametoindex(&name[..]).is_ok()),
            "it has a gate, and this one would have none: there is no interface {:?}",
            wanted[0]
        );
        if std::env::var_os(crate::SAME_LOG_VARIABLE).is_some() {
            nix::unistd::dup2_stderr(&offer.log.0)?;
        }
        crate::descriptors::grow_table(offer.descriptors);
        let Offer { has_gate, udp_sockets, router_links, listeners, verdict, .. } = offer;
        Ok(Some(Self {
            channel,
            verdict: Channel::new(verdict.0, TIMEOUT)?,
            has_gate,
            udp_sockets,
            router_links,
            listeners,
        }))
    }

    /// On its UDP sockets, and with a gate that is loaded but not attached.
    pub fn open_datapath(&mut self, config: &Config) -> Result<(Datapath, XdpHandle)> {
        let count = self.udp_sockets.len();
        if config.datapath.workers.is_some_and(|wanted| usize::from(wanted) != count) {
            tracing::warn!(
                "`workers` takes effect only after a restart; until then there are {count}"
            );
        }
        let sockets =
            BoundSockets::inherit(self.udp_sockets.drain(..).map(|socket| socket.0).collect())?;
        let (datapath, xdp) = minimalt_xdp::prepare(sockets, &config.datapath, &config.xdp)?;
        match xdp.report().interfaces.iter().find_map(|one| one.fallback.clone()) {
            Some(why) if self.has_gate => {
                Err(anyhow!(why).context("it has a gate, and this one would have none"))
            }
            _ => Ok((datapath, xdp)),
        }
    }

    pub fn take_router_links(&mut self) -> BTreeMap<u32, OwnedFd> {
        std::mem::take(&mut self.router_links)
            .into_iter()
            .map(|(index, link)| (index, link.0))
            .collect()
    }

    /// `None` if it has died. It may be paused with its keys half wiped, so this waits without limit.
    fn verdict(&self) -> Result<Option<Verdict>> {
        loop {
            match self.verdict.receive() {
                Err(error) if error.kind() == ErrorKind::TimedOut => {
                    tracing::warn!("still waiting for the old daemon")
                }
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(None),
                message => return Ok(Some(message?.decode()?)),
            }
        }
    }

    /// Once this succeeds, the old daemon will never send again. Keep `self` until the gate is in place.
    pub(in crate::control) fn take_over(
        &self,
        requests: &Rc<Requests>,
        workers: &mut [Paused],
        proxies: Prepared,
    ) -> Result<Restored> {
        let received = self
            .channel
            .send(&Progress::Prepared)
            .and_then(|()| Received::from(&self.channel, workers.len()));
        let (restored, unused) = match received {
            Ok(snapshot) => (Some(snapshot.restore(requests, workers, proxies)?), None),
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => (None, Some(proxies)),
            Err(error) => return Err(explain(error)),
        };
        // If this fails, the verdict says why.
        let _ = restored.as_ref().map(|_| self.channel.send(&Progress::Restored));
        match (self.verdict()?, restored) {
            (Some(Verdict::Resume(why)), _) => bail!("it carries on: {why}"),
            // Had it gone on after the snapshot, it would have said so first.
            (Some(Verdict::Commit) | None, Some(restored)) => Ok(restored),
            (_, None) => {
                tracing::warn!(
                    "the old daemon has died, so this one starts without its connections"
                );
                requests.node.shared_state.start_at(now());
                unused
                    .into_iter()
                    .for_each(|proxies| requests.reloader.proxies.apply(proxies, Vec::new()));
                Ok(Restored::default())
            }
        }
    }
}

fn explain(error: io::Error) -> anyhow::Error {
    match error.raw_os_error() {
        Some(libc::EMFILE) => anyhow!(
            "it has more sockets than this process may open\n  fix: raise the limit (ulimit -n)"
        ),
        _ => error.into(),
    }
}
