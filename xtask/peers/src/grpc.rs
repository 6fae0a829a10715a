//! A unary call over tonic and rustls. It does what tonic's generated code does, so that it builds
//! without protoc.

use crate::message::Text;
use crate::settings::{self, SERVER_NAME};
use crate::setup::Setup;
use crate::tasks;
use anyhow::{Result, anyhow};
use http::uri::PathAndQuery;
use rustls::crypto::CryptoProvider;
use std::convert::Infallible;
use std::fs;
use tonic::body::Body;
use tonic::client::Grpc;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint};
use tonic::transport::{Identity, Server, ServerTlsConfig};
use tonic::{Request, Response};
use tonic_prost::ProstCodec;
use tower::service_fn;

const METHOD: &str = "/bench.Bench/Exchange";

/// The same cipher and group as the other peers have.
fn choose_provider() -> Result<()> {
    CryptoProvider::clone(&settings::provider())
        .install_default()
        .map_err(|_| anyhow!("rustls already has a provider"))
}

async fn answer(request: http::Request<Body>) -> Result<http::Response<Body>, Infallible> {
    let method = service_fn(|_: Request<Text>| async { Ok(Response::new(Text::reply())) });
    Ok(tonic::server::Grpc::new(ProstCodec::default()).unary(method, request).await)
}

pub async fn serve(Setup { address, folder, .. }: Setup) -> Result<()> {
    choose_provider()?;
    let identity =
        Identity::from_pem(fs::read(folder.join("cert.pem"))?, fs::read(folder.join("key.pem"))?);
    let server = Server::builder().tls_config(ServerTlsConfig::new().identity(identity))?;
    let callers = TcpIncoming::bind(address)?.with_nodelay(Some(true));
    println!("listening");
    Ok(server.serve_with_incoming(service_fn(answer), callers).await?)
}

pub async fn load(Setup { address, folder, .. }: Setup) -> Result<()> {
    choose_provider()?;
    let root = Certificate::from_pem(fs::read(folder.join("cert.pem"))?);
    let tls = ClientTlsConfig::new().ca_certificate(root).domain_name(SERVER_NAME);
    let endpoint = Endpoint::from_shared(format!("https://{address}"))?.tls_config(tls)?;
    // Lazily, so that it gets the congestion control that the benchmark sets once it is up.
    tasks::load(Client { shared: endpoint.connect_lazy(), endpoint }).await
}

#[derive(Clone)]
struct Client {
    endpoint: Endpoint,
    shared: Channel,
}

async fn call(grpc: &mut Grpc<Channel>) -> Result<()> {
    grpc.ready().await?;
    let (request, path) = (Request::new(Text::request()), PathAndQuery::from_static(METHOD));
    let reply: Response<Text> = grpc.unary(request, path, ProstCodec::default()).await?;
    reply.get_ref().check_is_reply()
}

impl tasks::Client for Client {
    type Stream = Grpc<Channel>;

    /// rustls resumes the session, as it does for any tonic client.
    async fn call_anew(&self) -> Result<()> {
        call(&mut Grpc::new(self.endpoint.connect().await?)).await
    }

    async fn call(&self) -> Result<()> {
        call(&mut self.open().await?).await
    }

    async fn open(&self) -> Result<Self::Stream> {
        Ok(Grpc::new(self.shared.clone()))
    }
}

impl tasks::Stream for Grpc<Channel> {
    async fn exchange(&mut self) -> Result<()> {
        call(self).await
    }
}
