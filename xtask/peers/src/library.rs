//! The workloads over `minimalt-runtime`, with its default settings.

use crate::setup::Setup;
use crate::tasks::{self, BULK_BLOCK};
use anyhow::{Result, ensure};
use minimalt_runtime::{Allow, Builder, Connection, Dial, Endpoint, Identity, Listener, keyfile};
use minimalt_workload::server::Responder;
use minimalt_workload::{BLOCK, BULK_END, POLL_FOR, REPLY, REQUEST};
use minimalt_xdp::{Options, Preference};
use std::net::{Ipv4Addr, SocketAddr};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const SERVICE: &str = "bench";
/// A connection's buffer starts with this much, and doubles whenever a read fills it.
const FIRST_BUFFER: usize = 64;

fn bind(mut builder: Builder, setup: &Setup, address: SocketAddr) -> Result<Endpoint> {
    if setup.polls {
        builder = builder.spin(POLL_FOR);
    }
    let Some(interface) = setup.xdp.clone() else { return Ok(builder.bind(address)?) };
    let options =
        Options { interfaces: vec![interface], preference: Preference::Xdp, ..Options::default() };
    let (endpoint, gate) = builder.bind_with(address, |io| minimalt_xdp::open(io, &options))?;
    // The gate stays until the process ends.
    Box::leak(gate.into()).supervise()?;
    Ok(endpoint)
}

pub fn listen(setup: &Setup) -> Result<Listener> {
    let key = keyfile::read_or_create(setup.folder.join("host.key"))?;
    let endpoint = bind(Endpoint::builder().key(key), setup, setup.address)?;
    let listener = endpoint.listen(SERVICE, Allow::Anyone)?;
    println!("listening");
    Ok(listener)
}

pub async fn serve(setup: Setup) -> Result<()> {
    let listener = listen(&setup)?;
    loop {
        tokio::spawn(attend(listener.accept().await?.0));
    }
}

async fn attend(mut connection: Connection) -> Result<()> {
    let (mut responder, mut buffer) = (Responder::default(), Vec::with_capacity(FIRST_BUFFER));
    while let len @ 1.. = connection.read_buf(&mut buffer).await? {
        if let Some(reply) = responder.answer(&buffer) {
            connection.write_all(reply).await?;
        }
        buffer.clear();
        if len == buffer.capacity() && len < BLOCK {
            buffer.reserve(2 * len);
        }
    }
    Ok(connection.shutdown().await?)
}

#[derive(Clone)]
pub struct Client {
    pub endpoint: Endpoint,
    pub shared: Dial,
    pub own: Dial,
}

impl Client {
    pub fn new(setup: &Setup) -> Result<Self> {
        let server = Identity::of(&keyfile::read_private(setup.folder.join("host.key"))?);
        let shared = Dial::new(format!("{server}@{}", setup.address), SERVICE);
        let endpoint = bind(Endpoint::builder(), setup, (Ipv4Addr::UNSPECIFIED, 0).into())?;
        Ok(Self { endpoint, own: Dial { own_tunnel: true, ..shared.clone() }, shared })
    }

    async fn call_by(&self, dial: &Dial) -> Result<()> {
        let mut connection = self.endpoint.connect(dial).await?;
        connection.write_all(&REQUEST).await?;
        connection.shutdown().await?;
        let mut reply = Vec::with_capacity(2 * REPLY.len());
        connection.read_to_end(&mut reply).await?;
        ensure!(reply == REPLY, "the reply differs");
        Ok(())
    }
}

pub async fn load(setup: Setup) -> Result<()> {
    tasks::load(Client::new(&setup)?).await
}

impl tasks::Client for Client {
    type Stream = Connection;

    async fn call_anew(&self) -> Result<()> {
        self.call_by(&self.own).await
    }

    async fn call(&self) -> Result<()> {
        self.call_by(&self.shared).await
    }

    async fn open(&self) -> Result<Connection> {
        Ok(self.endpoint.connect(&self.shared).await?)
    }

    /// On UDP, since an interface has one gate.
    async fn another(&self, address: Ipv4Addr) -> Result<Self> {
        Ok(Self { endpoint: Endpoint::builder().bind((address, 0).into())?, ..self.clone() })
    }
}

impl tasks::Stream for Connection {
    async fn exchange(&mut self) -> Result<()> {
        self.write_all(&REQUEST).await?;
        Ok(self.read_exact(&mut [0; REPLY.len()]).await.map(drop)?)
    }

    async fn send_block(&mut self) -> Result<()> {
        Ok(self.write_all(&BULK_BLOCK).await?)
    }

    async fn end_bulk(&mut self) -> Result<[u8; 8]> {
        self.write_all(&[BULK_END]).await?;
        Ok(self.read_u64().await?.to_be_bytes())
    }
}
