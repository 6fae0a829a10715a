//! The workloads over quinn, on one thread. A tunnel is a QUIC connection, and a connection a stream.

use crate::orders::count_handshake;
use crate::settings::{self, SERVER_NAME};
use crate::setup::Setup;
use crate::tasks::{self, BULK_BLOCK};
use anyhow::{Context, Result, ensure};
use minimalt_workload::server::Responder;
use minimalt_workload::{AT_ONCE, BULK_END, POLL_FOR, REPLY, REQUEST};
use nix::sys::socket::{setsockopt, sockopt};
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::{AckFrequencyConfig, ClientConfig, Connection, Endpoint, EndpointConfig, Incoming};
use quinn::{RecvStream, SendStream, ServerConfig, TokioRuntime, TransportConfig};
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use tokio::net::UnixListener;
use tokio::sync::Notify;

const SOCKET_BUFFER: usize = 8 << 20;
const WINDOW: u32 = 16 << 20;
const PACKETS_PER_ACK: u32 = 10;
/// quinn sends ten packets at once, and loses them all if they exceed 64 KB.
const LONGEST_PACKET: u16 = 6500;
const CHUNKS_PER_READ: usize = 16;
const COUNT_EVERY: Duration = Duration::from_millis(20);
const LONGEST_UPLOAD: Duration = Duration::from_secs(600);

static RECEIVED: AtomicUsize = AtomicUsize::new(0);
static WORKED: Notify = Notify::const_new();

/// quinn has no way to poll, but tokio looks at the sockets without sleeping while a task is ready.
async fn keep_runtime_awake() {
    let mut worked_at = Instant::now();
    loop {
        if worked_at.elapsed() > POLL_FOR {
            WORKED.notified().await;
            worked_at = Instant::now();
        }
        if std::pin::pin!(WORKED.notified()).enable() {
            worked_at = Instant::now();
        } else {
            // The link's NAPI thread needs this core.
            std::thread::yield_now();
        }
        tokio::task::yield_now().await;
    }
}

fn transport(setup: &Setup) -> Arc<TransportConfig> {
    let (mut config, mut acks) = (TransportConfig::default(), AckFrequencyConfig::default());
    acks.ack_eliciting_threshold(PACKETS_PER_ACK.into());
    config
        // The link's, so that nothing is lost to finding it.
        .initial_mtu(setup.udp_payload.min(LONGEST_PACKET))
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

fn endpoint(setup: &Setup, address: SocketAddr, server: Option<ServerConfig>) -> Result<Endpoint> {
    let socket = UdpSocket::bind(address)?;
    setsockopt(&socket, sockopt::RcvBufForce, &SOCKET_BUFFER)?;
    setsockopt(&socket, sockopt::SndBufForce, &SOCKET_BUFFER)?;
    let mut config = EndpointConfig::default();
    config.max_udp_payload_size(setup.udp_payload)?;
    Ok(Endpoint::new(config, server, socket, Arc::new(TokioRuntime))?)
}

fn listen(setup: &Setup) -> Result<Endpoint> {
    let mut tls = settings::server(setup)?;
    tls.max_early_data_size = u32::MAX;
    let mut config = ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(tls)?));
    config.transport_config(transport(setup));
    let endpoint = endpoint(setup, setup.address, Some(config))?;
    setup.polls.then(|| tokio::spawn(keep_runtime_awake()));
    println!("listening");
    Ok(endpoint)
}

/// QUIC's defence against forged sources: no key agreement until the caller has returned a token.
pub async fn retry(setup: Setup) -> Result<()> {
    let endpoint = listen(&setup)?;
    while let Some(incoming) = endpoint.accept().await {
        match incoming.remote_address_validated() {
            true => drop(tokio::spawn(attend(incoming))),
            false => incoming.retry()?,
        }
    }
    Ok(())
}

pub async fn serve(setup: Setup) -> Result<()> {
    let endpoint = listen(&setup)?;
    while let Some(incoming) = endpoint.accept().await {
        tokio::spawn(attend(incoming));
    }
    Ok(())
}

/// Serves, and keeps printing how many bytes it has read.
pub async fn count(setup: Setup) -> Result<()> {
    tokio::spawn(async {
        loop {
            tokio::time::sleep(COUNT_EVERY).await;
            println!("{}", RECEIVED.load(Relaxed));
        }
    });
    serve(setup).await
}

async fn attend(incoming: Incoming) -> Result<()> {
    // So that a 0-RTT request is answered before the handshake ends.
    let (connection, _) = incoming.accept()?.into_0rtt().ok().context("a server always may")?;
    loop {
        let (mut send, mut receive) = connection.accept_bi().await?;
        // A stream's place is free only once its reply is acknowledged.
        if send.id().index() == AT_ONCE as u64 {
            connection.set_max_concurrent_bi_streams((8 * AT_ONCE as u32).into());
        }
        tokio::spawn(async move {
            let mut responder = Responder::default();
            let mut chunks: [_; CHUNKS_PER_READ] = Default::default();
            while let Some(count) = receive.read_chunks(&mut chunks).await? {
                WORKED.notify_one();
                for chunk in chunks[..count].iter_mut().map(std::mem::take) {
                    RECEIVED.fetch_add(chunk.len(), Relaxed);
                    if let Some(reply) = responder.answer(&chunk) {
                        send.write_all(reply).await?;
                    }
                }
            }
            anyhow::Ok(())
        });
    }
}

fn calling(setup: &Setup, local: Ipv4Addr) -> Result<Endpoint> {
    let tls = QuicClientConfig::try_from(settings::client(setup)?)?;
    let mut config = ClientConfig::new(Arc::new(tls));
    config.transport_config(transport(setup));
    let mut endpoint = endpoint(setup, (local, 0).into(), None)?;
    endpoint.set_default_client_config(config);
    Ok(endpoint)
}

/// Gives each caller of a Unix socket a QUIC connection of its own.
pub async fn bridge(setup: Setup) -> Result<()> {
    let endpoint = calling(&setup, Ipv4Addr::UNSPECIFIED)?;
    let listener = UnixListener::bind(setup.folder.join("quic.sock"))?;
    println!("listening");
    loop {
        let mut caller = listener.accept().await?.0;
        let connecting = endpoint.connect(setup.address, SERVER_NAME)?;
        tokio::spawn(async move {
            let (send, receive) = connecting.await?.open_bi().await?;
            let mut stream = tokio::io::join(receive, send);
            anyhow::Ok(tokio::io::copy_bidirectional(&mut caller, &mut stream).await?)
        });
    }
}

pub async fn upload(setup: Setup) -> Result<()> {
    tasks::bulk(&Client::connect(setup, Ipv4Addr::UNSPECIFIED).await?, LONGEST_UPLOAD)
        .await
        .map(drop)
}

pub async fn load(setup: Setup) -> Result<()> {
    setup.polls.then(|| tokio::spawn(keep_runtime_awake()));
    tasks::load(Client::connect(setup, Ipv4Addr::UNSPECIFIED).await?).await
}

#[derive(Clone)]
struct Client {
    endpoint: Endpoint,
    setup: Setup,
    shared: Connection,
    unconfirmed: Arc<Mutex<Vec<Connection>>>,
}

impl Client {
    async fn connect(setup: Setup, local: Ipv4Addr) -> Result<Self> {
        let endpoint = calling(&setup, local)?;
        let shared = endpoint.connect(setup.address, SERVER_NAME)?.await?;
        Ok(Self { endpoint, setup, shared, unconfirmed: Arc::default() })
    }
}

/// A new stream, which ends in the packet that carries its request.
async fn call(connection: &Connection) -> Result<()> {
    WORKED.notify_one();
    let (mut send, mut receive) = connection.open_bi().await?;
    send.write_all(&REQUEST).await?;
    send.finish()?;
    ensure!(receive.read_to_end(REPLY.len()).await? == REPLY, "the reply differs");
    Ok(())
}

impl tasks::Client for Client {
    type Stream = (SendStream, RecvStream);

    async fn call_anew(&self) -> Result<()> {
        let connecting = self.endpoint.connect(self.setup.address, SERVER_NAME)?;
        let (connection, early) = match connecting.into_0rtt() {
            Ok((connection, accepted)) => (connection, Some(accepted)),
            Err(connecting) => (connecting.await?, None),
        };
        call(&connection).await?;
        count_handshake(match early {
            Some(accepted) => accepted.await,
            None => false,
        });
        if self.setup.resumes {
            // The next ticket comes with the confirmation, and the caller does not wait for it.
            let mut unconfirmed = self.unconfirmed.lock().expect("no thread panics");
            unconfirmed.retain(|older| older.stats().frame_rx.handshake_done == 0);
            unconfirmed.push(connection);
        }
        Ok(())
    }

    async fn call(&self) -> Result<()> {
        call(&self.shared).await
    }

    async fn open(&self) -> Result<Self::Stream> {
        Ok(self.shared.open_bi().await?)
    }

    async fn another(&self, address: Ipv4Addr) -> Result<Self> {
        Self::connect(self.setup.clone(), address).await
    }
}

impl tasks::Stream for (SendStream, RecvStream) {
    async fn exchange(&mut self) -> Result<()> {
        WORKED.notify_one();
        self.0.write_all(&REQUEST).await?;
        Ok(self.1.read_exact(&mut [0; REPLY.len()]).await?)
    }

    async fn send_block(&mut self) -> Result<()> {
        Ok(self.0.write_chunk(BULK_BLOCK[..].into()).await?)
    }

    async fn end_bulk(&mut self) -> Result<[u8; 8]> {
        let mut receipt = [0; 8];
        self.0.write_all(&[BULK_END]).await?;
        Ok(self.1.read_exact(&mut receipt).await.map(|()| receipt)?)
    }
}
