use super::Endpoint;
use crate::driver::Driver;
use crate::engine::{MAX_SPIN, Maintenance, Node, NodeConfig, Worker, ranges, wildcard};
use crate::handles::Handles;
use minimalt_directory::{Certificate, Place, Settings, Trust};
use minimalt_io::{Datapath, Options, SetupError};
use minimalt_proto::Placement;
use minimalt_proto::wire::boxing::Version;
use minimalt_proto::{Config, Identity};
use minimalt_sodium::SigningKey;
use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

/// What an [`Endpoint`] starts with. Finish it inside a tokio runtime that has I/O and time enabled.
#[derive(Default)]
pub struct Builder {
    key: Option<SigningKey>,
    config: Config,
    users: HashMap<String, Arc<SigningKey>>,
    directories: Vec<String>,
    relays: Vec<String>,
    names: Settings,
    spin: Duration,
}

impl Builder {
    /// The host's key, which it needs in order to listen. See [`crate::keyfile`].
    pub fn key(self, key: SigningKey) -> Self {
        Self { key: Some(key), ..self }
    }

    /// Timeouts, limits and privacy settings.
    pub fn config(self, config: Config) -> Self {
        Self { config, ..self }
    }

    /// While work keeps coming more often than this, the endpoint keeps its runtime polling for it.
    /// That cuts latency, and can keep a core busy. By default it never polls. It is cut to 10 ms.
    pub fn spin(self, spin: Duration) -> Self {
        Self { spin: spin.min(MAX_SPIN), ..self }
    }

    /// A key to call with, when [`crate::Dial::user`] has this name, in any letter case.
    pub fn user(mut self, name: impl Into<String>, key: SigningKey) -> Self {
        self.users.insert(name.into().to_lowercase(), Arc::new(key));
        self
    }

    /// A directory, as `KEY@ADDRESS:PORT`, to find certified names at and to register at.
    pub fn directory(mut self, address: impl Into<String>) -> Self {
        self.directories.push(address.into());
        self
    }

    /// A relay, as `KEY@ADDRESS:PORT`, to be reachable through. It needs [`Self::key`].
    pub fn relay(mut self, address: impl Into<String>) -> Self {
        self.relays.push(address.into());
        self
    }

    /// The CAs that may certify names, and the keys that are revoked.
    pub fn trust(mut self, trust: Trust) -> Self {
        self.names.trust = trust;
        self
    }

    /// This host's name. It registers `advertise` as its addresses, or with none, those that it has.
    pub fn certificate(mut self, certificate: Certificate, advertise: &[SocketAddr]) -> Self {
        (self.names.certificate, self.names.advertise) =
            (Some(certificate), advertise.iter().copied().map(Place::Address).collect());
        self
    }

    /// On a random UDP port, of both IPv4 and IPv6.
    pub fn bind_client(self) -> Result<Endpoint, SetupError> {
        self.bind(wildcard(0))
    }

    /// On a UDP socket. `[::]:7400` takes IPv4 too.
    pub fn bind(self, address: SocketAddr) -> Result<Endpoint, SetupError> {
        Ok(self.bind_with(address, |options| Ok((Datapath::bind(options)?, ())))?.0)
    }

    /// On a datapath that `open` makes, such as that of `minimalt_xdp::open`. Returns what else it gave.
    pub fn bind_with<T>(
        mut self,
        address: SocketAddr,
        open: impl FnOnce(&Options) -> Result<(Datapath, T), SetupError>,
    ) -> Result<(Endpoint, T), SetupError> {
        let identity = self.key.as_ref().map(Identity::of);
        self.check(identity)?;
        let options = Options::new(address, &self.config, identity.as_ref());
        let (datapath, extra) = open(&Options { workers: Some(1), ..options })?;
        let config = NodeConfig {
            protocol: self.config,
            host_key: self.key,
            versions: Version::ALL.into(),
            access_router: None,
            port_is_random: address.port() == 0 && identity.is_none(),
        };
        let (node, parts) = Node::new(datapath, config)?;
        let Ok([parts]) = <[_; 1]>::try_from(parts) else {
            return Err(SetupError::new(
                "an endpoint has one worker",
                "pass the options on unchanged",
            ));
        };
        let (maintenance, names) = (Maintenance::new(node.clone())?, Arc::new(self.names));
        let resolver = maintenance.resolver.clone();
        resolver.configure(names.clone(), None);
        let handles = Handles { names, ..Handles::default() };
        let (worker, core) = Worker::new(node.clone(), parts)?;
        let driver = Driver::spawn(worker, core, handles, maintenance, self.spin)?;
        minimalt_sodium::wipe_stack();
        Ok((
            Endpoint { driver: Arc::new(driver), node, resolver, users: Arc::new(self.users) },
            extra,
        ))
    }

    fn check(&mut self, identity: Option<Identity>) -> Result<(), SetupError> {
        if tokio::runtime::Handle::try_current().is_err() {
            return Err(SetupError::new(
                "no tokio runtime is running",
                "make the endpoint inside one",
            ));
        }
        let out_of_range =
            |error: anyhow::Error| SetupError::new(error.to_string(), "change the `Config`");
        ranges::check_protocol(&self.config).map_err(out_of_range)?;
        let parse = |texts: &[String], role: &str| -> Result<Vec<_>, _> {
            let bad = |text, why| {
                SetupError::new(format!("{text:?} is no {role}: {why}"), "write KEY@ADDRESS:PORT")
            };
            texts.iter().map(|text| text.parse().map_err(|why| bad(text, why))).collect()
        };
        self.names.directories = parse(&self.directories, "directory")?;
        self.names.relays = parse(&self.relays, "relay")?;
        if identity.is_none() && !self.relays.is_empty() {
            return Err(SetupError::new("a relay lends its port to a key", "give the builder one"));
        }
        self.config.placement =
            if self.relays.is_empty() { Placement::Direct } else { Placement::Relayed };
        match &self.names.certificate {
            Some(own) if Some(own.identity) != identity => Err(SetupError::new(
                format!("the certificate is for the key {}", own.identity),
                "give the builder that key",
            )),
            Some(_) if self.directories.is_empty() => Err(SetupError::new(
                "a certificate needs a directory to register at",
                "give the builder one",
            )),
            _ => Ok(()),
        }
    }
}
