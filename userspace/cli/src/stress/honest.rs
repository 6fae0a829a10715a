//! The clients that a flood must not shut out.

use super::copy::SERVICE;
use super::network::CLIENT;
use anyhow::{Context, Result};
use minimalt_runtime::{Connection, Dial, Endpoint};
use std::cell::Cell;
use std::time::{Duration, Instant};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

const DEADLINE: Duration = Duration::from_secs(2);
/// New tunnels start at this interval even if the last is unfinished, so that slow ones are all counted.
const PAUSE: Duration = Duration::from_millis(10);
/// An established connection that is silent for this long counts as broken.
const STALL_LIMIT: Duration = Duration::from_secs(10);
const REQUEST: [u8; 28] = [b'Q'; 28];

pub(super) struct Tally {
    pub tried: usize,
    /// Of the new tunnels that had their answer in time, the shortest first.
    pub delays: Vec<Duration>,
    /// The slowest exchange on the established connection. `None` if that broke.
    pub stall: Option<Duration>,
}

pub(super) struct Honest {
    endpoint: Endpoint,
    dial: Dial,
}

async fn exchange(connection: &mut Connection) -> Option<()> {
    let mut answer = [0; REQUEST.len()];
    connection.write_all(&REQUEST).await.ok()?;
    connection.read_exact(&mut answer).await.ok().filter(|_| answer == REQUEST).map(drop)
}

async fn call(endpoint: Endpoint, dial: Dial) -> Option<Connection> {
    let mut connection = endpoint.connect(&dial).await.ok()?;
    exchange(&mut connection).await.map(|()| connection)
}

impl Honest {
    pub fn new(host: String, config: minimalt_proto::Config) -> Result<Self> {
        let endpoint = Endpoint::builder().config(config).bind((CLIENT, 0).into())?;
        Ok(Self { endpoint, dial: Dial { own_tunnel: true, ..Dial::new(host, SERVICE) } })
    }

    pub async fn establish(&self) -> Result<Connection> {
        let called = timeout(STALL_LIMIT, call(self.endpoint.clone(), self.dial.clone())).await;
        called.ok().flatten().context("the copy of the daemon serves no client, even with no flood")
    }

    pub async fn during<T>(
        &self,
        established: &mut Connection,
        flood: impl Future<Output = T>,
    ) -> (T, Tally) {
        let is_over = Cell::new(false);
        let flood = async { (flood.await, is_over.set(true)).0 };
        let keep_calling = async {
            let mut calls = JoinSet::new();
            while !is_over.get() {
                let (started, call) =
                    (Instant::now(), call(self.endpoint.clone(), self.dial.clone()));
                calls.spawn(async move {
                    timeout(DEADLINE, call).await.ok()?.map(|_| started.elapsed())
                });
                sleep(PAUSE).await;
            }
            calls.join_all().await
        };
        let keep_talking = async {
            let mut longest = Duration::ZERO;
            while !is_over.get() {
                let started = Instant::now();
                timeout(STALL_LIMIT, exchange(established)).await.ok()??;
                longest = longest.max(started.elapsed());
                sleep(PAUSE).await;
            }
            Some(longest)
        };
        let (outcomes, stall, result) = tokio::join!(keep_calling, keep_talking, flood);
        let mut delays = Vec::from_iter(outcomes.iter().flatten().copied());
        delays.sort();
        (result, Tally { tried: outcomes.len(), delays, stall })
    }
}
