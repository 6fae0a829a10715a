use crate::driver::Driver;
use crate::engine::{Node, parse_service};
use crate::pipe::{self, Opening};
use crate::{Allow, Listener};
use minimalt_directory::{Host, Resolver};
use minimalt_io::SetupError;
use minimalt_proto::{Identity, SessionId};
use minimalt_rpc::frame::{HEADER_LEN, Header};
use minimalt_rpc::typed::Connector;
use minimalt_rpc::{Code, Connection, Dial, Error, MAX_DELAY};
use minimalt_sodium::SigningKey;
use std::collections::HashMap;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;

mod builder;

pub use builder::Builder;

/// One UDP port, and the tunnels on it. Its clones share them.
///
/// Its worker is a task on the tokio runtime that made it. On a `current_thread` runtime, packets
/// and the application share one thread. When it and all its listeners and connections have been
/// dropped, that task does as [`Self::close`] does, and only then is the port free.
#[derive(Clone)]
pub struct Endpoint {
    driver: Arc<Driver>,
    node: Arc<Node<Infallible>>,
    resolver: Arc<Resolver>,
    users: Arc<HashMap<String, Arc<SigningKey>>>,
}

impl Endpoint {
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// An anonymous client on a random port.
    pub fn client() -> Result<Self, SetupError> {
        Self::builder().bind_client()
    }

    /// `None` without a key, or once it is closed.
    pub fn identity(&self) -> Option<Identity> {
        self.node.identity()
    }

    pub fn local_address(&self) -> SocketAddr {
        self.node.address()
    }

    /// The `KEY@ADDRESS:PORT` to give to callers, at a relay once one has lent a port. `None`
    /// without a key.
    pub fn address(&self) -> Option<String> {
        self.node.public_address()
    }

    pub fn listen(&self, service: &str, allow: Allow) -> Result<Listener, Error> {
        self.check_running()?;
        if self.identity().is_none() {
            let why = "this endpoint has no key, so nobody can call it; give its builder one";
            return Err(Code::Denied.because(why).into());
        }
        Listener::new(&self.driver, parse_service(service)?, allow)
    }

    /// Waits for the host's address, but not for the service, so that sending can begin at once. A
    /// refusal comes from the first read, or from [`crate::Receiver::accepted`].
    pub async fn connect(&self, dial: &Dial) -> Result<Connection, Error> {
        Ok(self.open(dial, None).await?.0)
    }

    /// As [`Self::connect`], with a first message. One of up to 30 KiB is sure to start in the very
    /// first packet.
    pub async fn connect_with(
        &self,
        dial: &Dial,
        function: u16,
        payload: &[u8],
    ) -> Result<Connection, Error> {
        Header::message(function, payload.len())?;
        let (mut connection, sent) = self.open(dial, Some((function, payload))).await?;
        if !sent {
            connection.sender.send(function, payload).await?;
        }
        Ok(connection)
    }

    fn check_running(&self) -> Result<(), Error> {
        if self.driver.has_stopped() { Err(pipe::stopped()) } else { Ok(()) }
    }

    /// Also returns whether `first` had room.
    async fn open(
        &self,
        dial: &Dial,
        first: Option<(u16, &[u8])>,
    ) -> Result<(Connection, bool), Error> {
        let bad = |why| Code::BadRequest.because(format!("{:?}: {why}", dial.host));
        let (host, service) =
            (dial.host.parse::<Host>().map_err(bad)?, parse_service(&dial.service)?);
        let no_user = |name| Code::NotFound.because(format!("the endpoint has no user {name:?}"));
        let user = dial
            .user
            .as_ref()
            .map(|name| self.users.get(&name.to_lowercase()).ok_or_else(|| no_user(name)));
        let user = user.transpose()?.cloned();
        self.check_running()?;
        let route = self.resolver.find(&host).await.map_err(|miss| miss.refusal)?;
        let server = route.target().identity;
        self.resolver.settings().trust.check_host(server)?;
        let (key, sent) = self.driver.with(|handles, core| {
            self.check_running()?;
            let tunnels = core.endpoint.tunnel_count();
            let caller = user.as_deref().map(Identity::of);
            let key = core.connect(&route, service, user, dial.own_tunnel)?;
            handles.insert(core, key, dial.datagrams, dial.max_delay.min(MAX_DELAY));
            handles.get(key).user = caller;
            let endpoint = &mut core.endpoint;
            let first = first
                .filter(|(_, payload)| HEADER_LEN + payload.len() <= endpoint.poll_send_space(key));
            if let Some((function, payload)) = first {
                endpoint.begin_message(key, function, payload.len());
                endpoint.write(key, payload);
            }
            if endpoint.tunnel_count() > tunnels {
                // The key agreement ran on the caller's stack.
                minimalt_sodium::wipe_stack();
            }
            Ok::<_, Error>((key, first.is_some()))
        })?;
        let opening = Opening::Calling(server, SessionId::default());
        Ok((pipe::connection(&self.driver, key, opening, dial.datagrams), sent))
    }

    /// Takes no more connections, and ends every tunnel. First it waits, for up to a minute, until
    /// peers have all that was written and have ended their side of each connection that was
    /// finished and dropped. A program that exits without this may lose its last bytes.
    pub async fn close(&self) {
        self.driver.close();
        self.driver.0.stopped.wait().await;
    }
}

impl Connector for Endpoint {
    async fn connect_with(
        &self,
        dial: &Dial,
        function: u16,
        payload: &[u8],
    ) -> Result<Connection, Error> {
        self.connect_with(dial, function, payload).await
    }
}
