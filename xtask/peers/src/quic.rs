//! The workloads over quinn, on one thread. A tunnel is a QUIC connection, and a connection a stream.

use crate::settings::SERVER_NAME;
use anyhow::{Context, Result};
use minimalt_workload::load::check_receipt;
use minimalt_workload::server::Responder;
use minimalt_workload::{AT_ONCE, BLOCK, BULK, BULK_END, PATIENCE, REPLY, REQUEST};
use minimalt_workload::{Sample, Stopwatch, Workload};
use nix::sys::socket::{setsockopt, sockopt};
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::{AckFrequencyConfig, ClientConfig, Connection, Endpoint, EndpointConfig, Incoming};
use quinn::{RecvStream, SendStream, ServerConfig, TokioRuntime, TransportConfig};
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;
use tokio::net::UnixListener;
use tokio::task::JoinSet;

const SOCKET_BUFFER: usize = 8 << 20;
const WINDOW: u32 = 16 << 20;
/// The link's, so that nothing is lost to finding it.
const UDP_PAYLOAD: u16 = 1472;
const PACKETS_PER_ACK: u32 = 10;
const COUNT_EVERY: Duration = Duration::from_millis(20);
const LONGEST_UPLOAD: Duration = Duration::from_secs(600);

static BULK_BLOCK: [u8; BLOCK] = [BULK; BLOCK];
static RECEIVED: AtomicUsize = AtomicUsize::new(0);

pub fn run(work: impl Future<Output = Result<()>>) -> Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}

fn transport() -> Arc<TransportConfig> {
    let (mut config, mut acks) = (TransportConfig::default(), AckFrequencyConfig::default());
    acks.ack_eliciting_threshold(PACKETS_PER_ACK.into());
    config
        .initial_mtu(UDP_PAYLOAD)
        .mtu_discovery_config(None)
        .ack_frequency_config(Some(acks))
        .stream_receive_window(WINDOW.into())
        .send_window(WINDOW.into())
        // Each stream that is allowed costs a new connection some work.
        .max_concurrent_bidi_streams((2 * AT_ONCE as u32).into())
        .max_concurrent_uni_streams(0u32.into())
        .max_idle_timeout(None);
    config.into()
}

fn endpoint(address: SocketAddr, server: Option<ServerConfig>) -> Result<Endpoint> {
    let socket = UdpSocket::bind(address)?;
    setsockopt(&socket, sockopt::RcvBufForce, &SOCKET_BUFFER)?;
    setsockopt(&socket, sockopt::SndBufForce, &SOCKET_BUFFER)?;
    Ok(Endpoint::new(EndpointConfig::default(), server, socket, Arc::new(TokioRuntime))?)
}

fn listen(address: SocketAddr, mut tls: rustls::ServerConfig) -> Result<Endpoint> {
    tls.max_early_data_size = u32::MAX;
    let mut config = ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(tls)?));
    config.transport_config(transport());
    let endpoint = endpoint(address, Some(config))?;
    println!("listening");
    Ok(endpoint)
}

/// QUIC's defence against forged sources: no key agreement until the caller has returned a token.
pub async fn retry(address: SocketAddr, tls: rustls::ServerConfig) -> Result<()> {
    let endpoint = listen(address, tls)?;
    while let Some(incoming) = endpoint.accept().await {
        match incoming.remote_address_validated() {
            true => drop(tokio::spawn(attend(incoming))),
            false => incoming.retry()?,
        }
    }
    Ok(())
}

pub async fn serve(address: SocketAddr, tls: rustls::ServerConfig) -> Result<()> {
    let endpoint = listen(address, tls)?;
    while let Some(incoming) = endpoint.accept().await {
        tokio::spawn(attend(incoming));
    }
    Ok(())
}

/// Serves, and keeps printing how many bytes it has read.
pub async fn count(address: SocketAddr, tls: rustls::ServerConfig) -> Result<()> {
    tokio::spawn(async {
        loop {
            tokio::time::sleep(COUNT_EVERY).await;
            println!("{}", RECEIVED.load(Relaxed));
        }
    });
    serve(address, tls).await
}

async fn attend(incoming: Incoming) -> Result<()> {
    // So that a 0-RTT request is answered before the handshake ends.
    let (connection, _) = incoming.accept()?.into_0rtt().ok().context("a server always may")?;
    loop {
        let (mut send, mut receive) = connection.accept_bi().await?;
        tokio::spawn(async move {
            let mut responder = Responder::default();
            while let Some(chunk) = receive.read_chunk(usize::MAX, true).await? {
                RECEIVED.fetch_add(chunk.bytes.len(), Relaxed);
                if let Some(reply) = responder.answer(&chunk.bytes) {
                    send.write_all(reply).await?;
                }
            }
            anyhow::Ok(())
        });
    }
}

fn calling(tls: rustls::ClientConfig) -> Result<Endpoint> {
    let mut config = ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls)?));
    config.transport_config(transport());
    let mut endpoint = endpoint((Ipv4Addr::UNSPECIFIED, 0).into(), None)?;
    endpoint.set_default_client_config(config);
    Ok(endpoint)
}

/// Gives each caller of a Unix socket a QUIC connection of its own.
pub async fn bridge(path: &Path, server: SocketAddr, tls: rustls::ClientConfig) -> Result<()> {
    let (endpoint, listener) = (calling(tls)?, UnixListener::bind(path)?);
    println!("listening");
    loop {
        let mut caller = listener.accept().await?.0;
        let connecting = endpoint.connect(server, SERVER_NAME)?;
        tokio::spawn(async move {
            let (send, receive) = connecting.await?.open_bi().await?;
            let mut stream = tokio::io::join(receive, send);
            anyhow::Ok(tokio::io::copy_bidirectional(&mut caller, &mut stream).await?)
        });
    }
}

async fn connect(server: SocketAddr, tls: rustls::ClientConfig) -> Result<Client> {
    let (resume, endpoint) = (tls.enable_early_data, calling(tls)?);
    let shared = endpoint.connect(server, SERVER_NAME)?.await?;
    Ok(Client { endpoint, server, shared, resume, unconfirmed: Vec::new() })
}

pub async fn upload(server: SocketAddr, tls: rustls::ClientConfig) -> Result<()> {
    connect(server, tls).await?.run(Workload::Bulk, LONGEST_UPLOAD).await.map(drop)
}

pub async fn load(server: SocketAddr, tls: rustls::ClientConfig) -> Result<()> {
    let mut client = connect(server, tls).await?;
    // The connections are kept running between orders.
    while let Some(order) = tokio::task::spawn_blocking(|| crate::orders().next()).await? {
        let (workload, span) = order?;
        crate::report(tokio::time::timeout(span + PATIENCE, client.run(workload, span)).await??);
    }
    Ok(())
}

struct Client {
    endpoint: Endpoint,
    server: SocketAddr,
    shared: Connection,
    resume: bool,
    unconfirmed: Vec<Connection>,
}

async fn exchange((send, receive): &mut (SendStream, RecvStream)) -> Result<()> {
    send.write_all(&REQUEST).await?;
    Ok(receive.read_exact(&mut [0; REPLY.len()]).await?)
}

/// A new stream, which ends in the packet that carries its request.
async fn call(connection: &Connection) -> Result<()> {
    let (mut send, mut receive) = connection.open_bi().await?;
    send.write_all(&REQUEST).await?;
    send.finish()?;
    let reply = receive.read_to_end(REPLY.len()).await?;
    anyhow::ensure!(reply == REPLY, "the reply differs");
    Ok(())
}

impl Client {
    async fn new_tunnel(&mut self) -> Result<()> {
        let (connection, early) = match self.endpoint.connect(self.server, SERVER_NAME)?.into_0rtt()
        {
            Ok((connection, accepted)) => (connection, Some(accepted)),
            Err(connecting) => (connecting.await?, None),
        };
        call(&connection).await?;
        crate::count_handshake(match early {
            Some(accepted) => accepted.await,
            None => false,
        });
        if self.resume {
            // The next ticket comes with the confirmation, and the caller does not wait for it.
            self.unconfirmed.retain(|older| older.stats().frame_rx.handshake_done == 0);
            self.unconfirmed.push(connection);
        }
        Ok(())
    }

    async fn run(&mut self, workload: Workload, span: Duration) -> Result<Sample> {
        let mut stream = None;
        if matches!(workload, Workload::Exchanges | Workload::Bulk) {
            exchange(stream.insert(self.shared.open_bi().await?)).await?;
        }
        let (watch, mut count) = (Stopwatch::start()?, 0);
        let started = watch.started;
        let go_on = move |count| count == 0 || started.elapsed() < span;
        match (workload, &mut stream) {
            (Workload::Bulk, Some((send, receive))) => {
                while go_on(count) {
                    send.write_chunk(BULK_BLOCK[..].into()).await?;
                    count += BLOCK;
                }
                let mut receipt = [0; 8];
                send.write_all(&[BULK_END]).await?;
                receive.read_exact(&mut receipt).await?;
                check_receipt(receipt, count)?;
            }
            (Workload::Parallel, _) => {
                let caller = |connection: Connection| async move {
                    let mut count = 0;
                    while go_on(count) {
                        call(&connection).await?;
                        count += 1;
                    }
                    anyhow::Ok(count)
                };
                let callers: JoinSet<_> =
                    (0..AT_ONCE).map(|_| caller(self.shared.clone())).collect();
                count = callers.join_all().await.into_iter().sum::<Result<_>>()?;
            }
            (_, stream) => {
                while go_on(count) {
                    match stream {
                        Some(stream) => exchange(stream).await?,
                        None if workload == Workload::Tunnels => self.new_tunnel().await?,
                        None => call(&self.shared).await?,
                    }
                    count += 1;
                }
            }
        }
        watch.stop(count)
    }
}
