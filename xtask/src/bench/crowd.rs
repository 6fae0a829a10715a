//! Many real clients on the protocol core, in cohorts that each have a socket and a clock.
//!
//! A cohort does its key agreements first, and its clock stands still until its first packets are
//! let go. From then on it behaves as any client: it proves its address, acknowledges and closes.

use anyhow::{Result, bail, ensure};
use minimalt_lab::{CLIENT, PORT, SERVER};
use minimalt_proto::limits::MAX_PACKET;
use minimalt_proto::wire::header::GateKey;
use minimalt_proto::{Config, Delivery, Endpoint, Event, Framing, HostKeys, Identity, PacketSink};
use minimalt_proto::{
    Ecn, Failure, LookupId, Path, Platform, PostQuantum, Request, ResetCode, ServiceName, Target,
    Time,
};
use minimalt_sodium::SigningKey;
use minimalt_workload::{PATIENCE, Sample, Stopwatch};
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use slab::Slab;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub const COHORT: usize = 64;
/// Daemons call this to warm a tunnel. The server refuses it by itself.
pub const NO_SERVICE: &str = "minimalt.warm";
/// Enough to keep the server busy, and far fewer than it queues.
const MAX_UNANSWERED: usize = 3 * COHORT;
/// Added to the probe's round trip, so that waiting in the server's queue does not pass for loss.
const QUEUE_ALLOWANCE: Duration = Duration::from_millis(20);
/// A cohort with no timer this near has nothing more to say.
const SETTLED: Duration = Duration::from_secs(2);
const LONG: Duration = Duration::from_secs(3600);
const PATH: Path = Path::udp(IpAddr::V4(CLIENT), SocketAddr::new(IpAddr::V4(SERVER), PORT));

/// A host with no gate.
struct Bare;

impl Platform for Bare {
    fn fill_random(&mut self, bytes: &mut [u8]) {
        minimalt_sodium::fill_random(bytes);
    }

    fn host_keys(&self) -> Option<Arc<HostKeys>> {
        None
    }

    fn source_for(&mut self, remote: SocketAddr) -> Option<IpAddr> {
        (remote == PATH.remote).then_some(PATH.local)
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

#[derive(Default)]
struct Outbox {
    packets: Vec<Vec<u8>>,
    next: Vec<u8>,
}

impl PacketSink for Outbox {
    fn reserve(&mut self, _: Path, len: usize) -> &mut [u8] {
        self.next = vec![0; len];
        &mut self.next
    }

    fn punch(&mut self, _: Path, _: &[u8], _: bool) {
        unreachable!("only a server with a relay punches");
    }

    fn commit(&mut self, len: usize, _: Ecn) {
        self.next.truncate(len);
        self.packets.push(std::mem::take(&mut self.next));
    }
}

/// What each client does: as in the paper, it connects and sends no data.
#[derive(Clone)]
pub struct Errand {
    pub server: Identity,
    pub service: ServiceName,
    pub user: Option<Arc<SigningKey>>,
    /// The tunnel stays when its connection has ended, and so has a post-quantum exchange unless that is off.
    pub lasting: bool,
    pub post_quantum: PostQuantum,
}

pub struct Cohort {
    endpoint: Endpoint,
    socket: UdpSocket,
    outbox: Outbox,
    /// The clock's reading, and since when it has run on from that.
    clock: (Time, Option<Instant>),
    unanswered: usize,
    expects_refusal: bool,
    expects_mix: bool,
}

impl Errand {
    /// Call it in the client's namespace.
    pub fn prepare(&self) -> Result<Cohort> {
        let socket = UdpSocket::bind((CLIENT, 0))?;
        socket.connect(PATH.remote)?;
        let config = Config {
            idle_timeout: LONG,
            keepalive_interval: LONG,
            rekey_interval: LONG,
            post_quantum: self.post_quantum,
            ..Config::default()
        };
        let now = Time::ZERO + LONG;
        let endpoint = Endpoint::new(config, Box::new(Bare), now);
        let (outbox, clock) = (Outbox::default(), (now, None));
        let mut cohort = Cohort {
            endpoint,
            socket,
            outbox,
            clock,
            unanswered: COHORT,
            expects_refusal: self.service.as_str() == NO_SERVICE,
            expects_mix: self.lasting && self.post_quantum != PostQuantum::Off,
        };
        cohort.learn_record(Target::new(self.server, vec![PATH.remote]))?;
        for client in 0..COHORT as u16 {
            // Requests share a tunnel if their targets are equal. `Bare` has no route to this one.
            let distinct = self.lasting.then(|| SocketAddr::new(PATH.local, client));
            let addresses = [PATH.remote].into_iter().chain(distinct).collect();
            let connection = cohort.endpoint.connect(Request {
                target: Arc::new(Target::new(self.server, addresses)),
                service: self.service,
                user: self.user.clone(),
                own_tunnel: !self.lasting,
            })?;
            cohort.endpoint.finish(connection);
        }
        // This leaves the first packets in the outbox.
        cohort.advance()?;
        Ok(cohort)
    }
}

impl Cohort {
    fn now(&self) -> Time {
        self.clock.0 + self.clock.1.map_or(Duration::ZERO, |since| since.elapsed())
    }

    fn learn_record(&mut self, server: Target) -> Result<()> {
        self.endpoint.lookup(server.into(), LookupId(0));
        self.advance().and_then(|()| self.flush())?;
        self.clock.0 = self.clock.0 + QUEUE_ALLOWANCE;
        self.socket.set_read_timeout(Some(PATIENCE))?;
        let found = self.receive_one()
            && matches!(self.endpoint.next_event(), Some(Event::Found(_, Ok(_))));
        ensure!(found, "the server does not answer a probe with its record");
        Ok(self.socket.set_nonblocking(true)?)
    }

    fn receive_one(&mut self) -> bool {
        let mut packet = [0; MAX_PACKET];
        let Ok(len) = self.socket.recv(&mut packet) else { return false };
        self.endpoint.set_time(self.now());
        self.endpoint.receive(PATH.into(), &mut packet[..len]);
        true
    }

    fn advance(&mut self) -> Result<()> {
        let now = self.now();
        self.endpoint.set_time(now);
        while self.endpoint.deadline() <= now {
            while let Some(event) = self.endpoint.next_event() {
                let Event::Changed(connection) = event else {
                    bail!("the server demands puzzles, so its budget is too small for this");
                };
                let ended = match self.endpoint.status(connection).failure {
                    Some(Failure::Refused(ResetCode::NoSuchService)) if self.expects_refusal => {
                        true
                    }
                    Some(failure) => bail!("a client failed: {failure}"),
                    None => self.endpoint.deliver(connection, Framing::Raw, |_| 0) == Delivery::End,
                };
                if ended {
                    self.endpoint.release(connection);
                    self.unanswered -= 1;
                }
            }
            self.endpoint.poll(&mut self.outbox);
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        Ok(self.outbox.packets.drain(..).try_for_each(|p| self.socket.send(&p).map(drop))?)
    }

    fn is_settled(&self) -> bool {
        self.unanswered == 0
            && self.endpoint.deadline() > self.now() + SETTLED
            && (!self.expects_mix || self.endpoint.tunnels().all(|tunnel| tunnel.post_quantum))
    }

    pub fn rekey(mut self) -> Self {
        self.endpoint.set_time(self.now());
        self.endpoint.rekey_all();
        self
    }
}

/// Lets the cohorts go as fast as the server answers, at most `max_active` at a time, and hands each
/// to `retire` once it has settled. The sample ends when the service has closed the last connection.
pub fn drive(
    cohorts: impl Iterator<Item = Result<Cohort>>,
    max_active: usize,
    mut retire: impl FnMut(Cohort),
) -> Result<Sample> {
    let (mut poll, mut events) = (Poll::new()?, Events::with_capacity(256));
    let (mut cohorts, mut active) = (cohorts.peekable(), Slab::<Cohort>::new());
    let (watch, mut released, mut answered) = (Stopwatch::start()?, 0, None);
    while cohorts.peek().is_some() || !active.is_empty() {
        let unanswered: usize = active.iter().map(|(_, cohort)| cohort.unanswered).sum();
        let mut wait = Duration::from_millis(1);
        if unanswered <= MAX_UNANSWERED
            && active.len() < max_active
            && let Some(cohort) = cohorts.next()
        {
            let (mut cohort, token) = (cohort?, Token(active.vacant_key()));
            let socket = cohort.socket.as_raw_fd();
            poll.registry().register(&mut SourceFd(&socket), token, Interest::READABLE)?;
            // The next one's probe must not queue behind this one's first packets.
            cohorts.peek();
            cohort.clock.1.get_or_insert_with(Instant::now);
            active.insert(cohort);
            (released, wait) = (released + COHORT, Duration::ZERO);
        } else if unanswered == 0 && answered.is_none() && cohorts.peek().is_none() {
            answered = Some(watch.stop(released)?);
        }
        poll.poll(&mut events, Some(wait))?;
        for event in &events {
            while active[event.token().0].receive_one() {}
        }
        let mut settled = Vec::new();
        for (key, cohort) in &mut active {
            cohort.advance().and_then(|()| cohort.flush())?;
            if cohort.is_settled() {
                settled.push(key);
            }
        }
        for cohort in settled.into_iter().map(|key| active.remove(key)) {
            poll.registry().deregister(&mut SourceFd(&cohort.socket.as_raw_fd()))?;
            retire(cohort);
        }
    }
    answered.map_or_else(|| watch.stop(released), Ok)
}
