//! `forward udp:`. Each source has a connection of its own, so that answers find their way back.

use super::{BUFFER_LEN, fits, next_datagram};
use crate::commands::running::{RETRY_PAUSE, spawn, warn};
use anyhow::{Context, Result, anyhow, ensure};
use foldhash::HashMap;
use minimalt_client::{Client, Connection, Dial, Error, Message};
use minimalt_daemon::config::DEFAULT_IDLE_TIMEOUT;
use minimalt_daemon::proxy::{Ends, MAX_FLOWS, UdpListener};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};

/// Datagrams that wait for the daemon: of one source, and in bytes of all.
const MAX_QUEUED: usize = 256;
const MAX_QUEUED_BYTES: usize = 32 << 20;
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

type Queued = (Vec<u8>, OwnedSemaphorePermit);

struct Forwarder {
    client: Client,
    dial: Dial,
    listener: UdpListener,
    idle_timeout: Duration,
}

struct Flow {
    queue: mpsc::Sender<Queued>,
    task: JoinHandle<()>,
    heard_at: Instant,
}

pub async fn forward(
    client: Client,
    address: SocketAddr,
    dial: Dial,
    idle_timeout: Option<Duration>,
) -> Result<()> {
    let idle_timeout = idle_timeout.unwrap_or(DEFAULT_IDLE_TIMEOUT);
    ensure!(!idle_timeout.is_zero(), "--idle-timeout must be long enough for an answer to come");
    let listener =
        UdpListener::bind(address).with_context(|| format!("cannot listen on udp:{address}"))?;
    tracing::info!("forwarding udp:{}", listener.address()?);
    let dial = Dial { datagrams: true, ..dial };
    let forwarder = Arc::new(Forwarder { client, dial, listener, idle_timeout });
    let (mut flows, mut buffer) = (HashMap::default(), vec![0; BUFFER_LEN]);
    let room = Arc::new(Semaphore::new(MAX_QUEUED_BYTES));
    loop {
        let (len, ends) = match forwarder.listener.receive(&mut buffer).await {
            Ok((len, ends)) if fits(len, ends.source) => (len, ends),
            Ok(_) => continue,
            Err(error) => {
                warn(&anyhow::Error::from(error).context("cannot receive"));
                sleep(RETRY_PAUSE).await;
                continue;
            }
        };
        let flow = forwarder.flow(&mut flows, ends);
        let share = room.clone().try_acquire_many_owned(len as u32).ok();
        if share.and_then(|share| flow.queue.try_send((buffer[..len].into(), share)).ok()).is_none()
        {
            warn(&anyhow!("dropped a datagram from {}: the daemon is behind", ends.source));
        }
    }
}

impl Forwarder {
    fn flow<'a>(self: &Arc<Self>, flows: &'a mut HashMap<Ends, Flow>, ends: Ends) -> &'a Flow {
        if flows.get(&ends).is_none_or(|flow| flow.queue.is_closed()) {
            let displaced = match flows.remove(&ends) {
                None if flows.len() >= MAX_FLOWS => {
                    let stalest = flows
                        .iter()
                        .min_by_key(|(_, flow)| (!flow.queue.is_closed(), flow.heard_at));
                    stalest.map(|(ends, _)| *ends).and_then(|ends| flows.remove(&ends))
                }
                ended => ended,
            };
            // One that has ended is left to say why. A live one must not outlast its place.
            displaced.filter(|flow| !flow.queue.is_closed()).inspect(|flow| flow.task.abort());
        }
        let flow = flows.entry(ends).or_insert_with(|| {
            let ((queue, queued), forwarder) = (mpsc::channel(MAX_QUEUED), self.clone());
            let task = spawn(async move {
                forwarder.carry(ends, queued).await.with_context(|| format!("from {}", ends.source))
            });
            Flow { queue, task, heard_at: Instant::now() }
        });
        flow.heard_at = Instant::now();
        flow
    }

    async fn carry(&self, ends: Ends, mut queued: mpsc::Receiver<Queued>) -> Result<()> {
        let Some((first, share)) = queued.recv().await else { return Ok(()) };
        let Connection { mut sender, mut receiver } =
            self.client.connect_with_datagram(&self.dial, 0, &first).await?;
        drop((first, share));
        let answered = Notify::new();
        let requests = async {
            loop {
                let datagram = tokio::select! {
                    biased;
                    datagram = queued.recv() => datagram,
                    () = answered.notified() => continue,
                    () = sleep(self.idle_timeout) => None,
                };
                let Some((datagram, _share)) = datagram else { break };
                // If the daemon stops taking datagrams, the receiver learns why.
                if sender.send_datagram(0, &datagram).await.is_err() {
                    break;
                }
            }
            // From now on this source gets a new connection.
            queued.close();
            let _ = timeout(CLOSE_TIMEOUT, sender.finish()).await;
            sleep(CLOSE_TIMEOUT).await;
        };
        let answers = async {
            let mut message = Message::default();
            while next_datagram(&mut receiver, &mut message).await? {
                answered.notify_one();
                if let Err(error) = self.listener.answer(ends, &message.payload).await {
                    warn(&anyhow!("cannot answer {}: {error}", ends.source));
                }
            }
            Ok(())
        };
        let ended = tokio::select! {
            ended = answers => ended,
            () = requests => Ok(()),
        };
        // A dead UDP target shows only once a datagram has gone to it, so it is never a refusal.
        let is_abort = |error: &anyhow::Error| match error.downcast_ref() {
            Some(Error::Refused(refusal)) => !refusal.code.is_safe_to_retry(),
            other => matches!(other, Some(Error::Reset(_))),
        };
        ended.map_err(|error| match is_abort(&error) {
            true => anyhow!("{error}; check that the service's udp: target is running"),
            false => error,
        })
    }
}
