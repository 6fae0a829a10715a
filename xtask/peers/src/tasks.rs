//! The workloads for transports that run on tokio, on one thread.

use crate::orders;
use anyhow::{Result, bail};
use minimalt_workload::load::check_receipt;
use minimalt_workload::{AT_ONCE, BLOCK, BULK, PATIENCE, PEERS, Sample, Stopwatch, Workload};
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};
use tokio::task::JoinSet;

pub static BULK_BLOCK: [u8; BLOCK] = [BULK; BLOCK];

pub trait Outcome<T = ()>: Future<Output = Result<T>> + Send {}

impl<T, F: Future<Output = Result<T>> + Send> Outcome<T> for F {}

/// A client with one tunnel open.
pub trait Client: Clone + Send + Sync + 'static {
    type Stream: Stream;

    /// One exchange on a new tunnel.
    fn call_anew(&self) -> impl Outcome;

    /// One exchange on a new connection of the open tunnel.
    fn call(&self) -> impl Outcome;

    fn open(&self) -> impl Outcome<Self::Stream>;

    /// A client with a socket of its own.
    fn another(&self, _address: Ipv4Addr) -> impl Outcome<Self> {
        async { bail!("this transport has no such workload") }
    }
}

pub trait Stream: Send + 'static {
    fn exchange(&mut self) -> impl Outcome;

    /// Sends [`BULK_BLOCK`].
    fn send_block(&mut self) -> impl Outcome {
        async { bail!("this transport has no such workload") }
    }

    /// Ends a bulk transfer, and returns the service's receipt.
    fn end_bulk(&mut self) -> impl Outcome<[u8; 8]> {
        async { bail!("this transport has no such workload") }
    }
}

/// As a task, since waking the future of `block_on` costs a system call.
pub fn run(work: impl Outcome + 'static) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(runtime.spawn(work))?
}

pub async fn load<C: Client>(client: C) -> Result<()> {
    let mut load = Load { client, peers: Vec::new() };
    orders::announce();
    // The tunnels are kept running between orders.
    while let Some((workload, span)) = tokio::task::spawn_blocking(orders::next).await?? {
        orders::report(tokio::time::timeout(span + PATIENCE, load.run(workload, span)).await??);
    }
    Ok(())
}

struct Load<C> {
    client: C,
    peers: Vec<C>,
}

/// What one caller does again and again.
enum Step<C: Client> {
    Tunnel(C),
    Connection(C),
    Exchange(C::Stream),
}

impl<C: Client> Step<C> {
    async fn exchanges(client: &C) -> Result<Self> {
        let mut stream = client.open().await?;
        stream.exchange().await.map(|()| Self::Exchange(stream))
    }

    /// At least once. Returns how long each took.
    async fn repeat(mut self, until: Instant) -> Result<Vec<Duration>> {
        let (mut times, mut now) = (Vec::new(), Instant::now());
        while times.is_empty() || now < until {
            match &mut self {
                Self::Tunnel(client) => client.call_anew().await?,
                Self::Connection(client) => client.call().await?,
                Self::Exchange(stream) => stream.exchange().await?,
            }
            let began = std::mem::replace(&mut now, Instant::now());
            times.push(now - began);
        }
        Ok(times)
    }
}

impl<C: Client> Load<C> {
    async fn run(&mut self, workload: Workload, span: Duration) -> Result<Sample> {
        let client = &self.client;
        let steps = match workload {
            Workload::Tunnels => vec![Step::Tunnel(client.clone())],
            Workload::Connections => vec![Step::Connection(client.clone())],
            Workload::Parallel => (0..AT_ONCE).map(|_| Step::Connection(client.clone())).collect(),
            Workload::Exchanges => vec![Step::exchanges(client).await?],
            Workload::Peers => self.peer_steps().await?,
            Workload::Bulk => return bulk(client, span).await,
        };
        let watch = Stopwatch::start()?;
        let callers =
            JoinSet::from_iter(steps.into_iter().map(|it| it.repeat(watch.started + span)));
        let times = callers.join_all().await.into_iter().collect::<Result<Vec<_>>>()?;
        watch.stop_with(times.concat())
    }

    /// Each has an address of the lab's crowd.
    async fn peer_steps(&mut self) -> Result<Vec<Step<C>>> {
        for index in self.peers.len()..PEERS {
            self.peers.push(self.client.another(Ipv4Addr::new(10, 200, index as u8, 1)).await?);
        }
        let mut steps = Vec::new();
        for peer in &self.peers {
            steps.push(Step::exchanges(peer).await?);
        }
        Ok(steps)
    }
}

/// The clock runs until the service has the last byte.
pub async fn bulk(client: &impl Client, span: Duration) -> Result<Sample> {
    let mut stream = client.open().await?;
    stream.exchange().await?;
    let (watch, mut bytes) = (Stopwatch::start()?, 0);
    while bytes == 0 || watch.started.elapsed() < span {
        stream.send_block().await?;
        bytes += BLOCK;
    }
    check_receipt(stream.end_bulk().await?, bytes)?;
    watch.stop(bytes)
}
