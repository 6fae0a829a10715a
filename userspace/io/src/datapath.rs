//! Binds the UDP sockets, and builds what each worker needs.

use crate::gate::{Secrets, Settings};
use crate::steering::{KernelGate, Steering, TunnelTable};
use crate::udp::Udp;
use crate::{Port, Routes, SetupError, now};
use minimalt_proto::limits::{MAX_IDS_PER_TUNNEL, MAX_LOOKUPS};
use minimalt_proto::wire::header::KnockKey;
use minimalt_proto::{Config, Identity, Placement, Time};
use mio::{Poll, Waker};
use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

pub const MAX_WORKERS: u8 = 64;
/// About a third of one core's key agreements.
const FIRST_PACKETS_PER_SECOND: u64 = 10_000;

#[derive(Clone)]
pub struct Options {
    pub listen: SocketAddr,
    /// `None` is one, or for a server on XDP one for each queue, up to the number of CPUs.
    pub workers: Option<u8>,
    /// `None` for a host that only connects.
    pub knock: Option<KnockKey>,
    /// Above this many a second, the gate demands puzzles.
    pub first_packets_per_worker: u32,
    /// The size of the kernel's tunnel map.
    pub max_ids: u32,
    /// Tunnels that may use one-time IDs. With none, the gates accept no tokens.
    pub max_token_tunnels: u32,
    pub is_behind_router: bool,
}

impl Options {
    /// With limits that suit `config`. `server` is this host's identity, if it accepts tunnels.
    pub fn new(listen: SocketAddr, config: &Config, server: Option<&Identity>) -> Self {
        // At this rate a replay set cannot fill during its key's life.
        let sustainable =
            config.max_replay_entries as u64 / (2 * config.ephemeral_interval.as_secs().max(1));
        // Each worker's share of the tunnels is rounded up.
        let max_tunnels = config.max_tunnels as u32 + u32::from(MAX_WORKERS);
        Self {
            listen,
            workers: None,
            knock: server.map(KnockKey::of),
            first_packets_per_worker: FIRST_PACKETS_PER_SECOND.min(sustainable) as u32,
            max_ids: (config.max_tunnels * MAX_IDS_PER_TUNNEL + MAX_LOOKUPS) as u32,
            max_token_tunnels: if config.uses_one_time_ids() { max_tunnels } else { 0 },
            is_behind_router: config.placement == Placement::BehindRouter,
        }
    }
}

/// What one worker takes to its thread.
pub struct WorkerIo {
    pub port: Port,
    /// The port's sockets are registered here, under tokens below [`Port::FIRST_FREE_TOKEN`].
    pub poll: Poll,
    pub waker: Arc<Waker>,
    pub table: TunnelTable,
    pub routes: Routes,
}

pub struct Datapath {
    pub steering: Arc<Steering>,
    pub address: SocketAddr,
    /// No other process has had the port since this time.
    pub bound_at: Time,
    pub workers: Vec<WorkerIo>,
}

impl Datapath {
    /// UDP only. It needs no privilege and starts no thread.
    pub fn bind(options: &Options) -> Result<Self, SetupError> {
        let sockets = BoundSockets::bind(options.listen, options.workers.unwrap_or(1))?;
        Ok(Self::new(sockets, options, None)?)
    }

    /// For the crate that loads a kernel gate.
    pub fn new(
        BoundSockets { sockets, bound_at }: BoundSockets,
        options: &Options,
        kernel: Option<Arc<dyn KernelGate>>,
    ) -> io::Result<Self> {
        let (address, count) = (sockets[0].address(), sockets.len() as u8);
        let rate = options.first_packets_per_worker.saturating_mul(count.into());
        let settings = Settings {
            port: address.port(),
            one_time_ids: options.max_token_tunnels > 0,
            ..Settings::new(options.knock.is_some(), count, rate)
        };
        let secrets = Secrets::random(options.knock.unwrap_or(KnockKey([0; 16])));
        let steering = Arc::new(Steering::new(settings, secrets, kernel)?);
        let mut workers = Vec::new();
        for (index, mut udp) in (0..).zip(sockets) {
            if options.is_behind_router {
                udp.stay_behind_router()?;
            }
            let poll = Poll::new()?;
            let port = Port::new(index, udp, steering.clone(), poll.registry())?;
            let (table, routes) = (steering.table(index)?, Routes::for_this_user()?);
            workers.push(WorkerIo { waker: port.waker(), port, poll, table, routes });
        }
        Port::connect_all(workers.iter_mut().map(|worker| &mut worker.port).collect());
        Ok(Self { steering, address, bound_at, workers })
    }
}

/// A UDP socket for each worker, all on one port. Packets queue there while a kernel gate loads.
pub struct BoundSockets {
    sockets: Vec<Udp>,
    bound_at: Time,
}

impl BoundSockets {
    pub fn bind(listen: SocketAddr, workers: u8) -> Result<Self, SetupError> {
        if !(1..=MAX_WORKERS).contains(&workers) {
            let fix = format!("choose 1 to {MAX_WORKERS}");
            return Err(SetupError::new(format!("cannot run {workers} workers"), fix));
        }
        let bind = |address, reuse_port| {
            Udp::bind(address, reuse_port)
                .map_err(|error| SetupError::cannot_listen(listen, &error))
        };
        // A bind without SO_REUSEPORT proves that no other process has the port.
        let mut sockets = vec![bind(listen, false)?];
        if workers > 1 {
            let address = sockets.remove(0).address();
            sockets = (0..workers).map(|_| bind(address, true)).collect::<Result<_, _>>()?;
        }
        Ok(Self { sockets, bound_at: now() })
    }

    /// Those of another process, one for each of its workers. Until that has stopped, nothing may
    /// use them, and [`Datapath::bound_at`] does not hold.
    pub fn inherit(sockets: Vec<OwnedFd>) -> io::Result<Self> {
        if !(1..=MAX_WORKERS.into()).contains(&sockets.len()) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let sockets = sockets.into_iter().map(|socket| Udp::from_socket(socket.into()));
        Ok(Self { sockets: sockets.collect::<Result<_, _>>()?, bound_at: now() })
    }
}
