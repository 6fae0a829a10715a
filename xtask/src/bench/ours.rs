//! Our own daemons, reached as users reach them.

use super::Bench;
use super::driver::{Driver, Sockets};
use super::service::{LOCAL, Service};
use anyhow::{Context, Result};
use minimalt_lab::{Daemon, Datapath, Lab};
use minimalt_workload::Way;
use socket2::SockAddr;
use std::path::Path;
use toml::{Table, Value};

const SERVICE: &str = "[service.bench]\nto = 'unix:bench.sock'\nallow = ['anyone']";

/// Two daemons, and the benchmark's service behind them.
pub struct Tunnelled {
    pub client: Daemon,
    pub server: Daemon,
    _service: Service,
}

fn merge(into: &mut Table, from: Table) {
    for (key, value) in from {
        match (into.get_mut(&key), value) {
            (Some(Value::Table(old)), Value::Table(new)) => merge(old, new),
            (_, value) => drop(into.insert(key, value)),
        }
    }
}

/// Later pieces override earlier ones, key by key.
fn merged<'a>(pieces: impl IntoIterator<Item = &'a str>) -> Result<String> {
    let mut all = Table::new();
    for piece in pieces {
        merge(&mut all, piece.parse().with_context(|| format!("{piece:?} is not TOML"))?);
    }
    Ok(all.to_string())
}

impl Tunnelled {
    pub fn start(
        lab: &Lab,
        binary: &Path,
        datapath: Datapath,
        server_config: &str,
    ) -> Result<Self> {
        let datapath = datapath.config();
        Self::with(lab, binary, &datapath, &merged([&datapath, SERVICE, server_config])?)
    }

    /// With the command line's configuration on top.
    pub(super) fn for_bench(
        bench: &Bench,
        lab: &Lab,
        datapath: Datapath,
        both: &str,
        server: &str,
    ) -> Result<Self> {
        let (options, datapath) = (bench.options, datapath.config());
        let config = |own: &[&str], lines: &[String]| {
            let typed = options.config.iter().chain(lines).map(String::as_str);
            merged([&datapath, both].into_iter().chain(own.iter().copied()).chain(typed))
        };
        let client = config(&[], &options.client_config)?;
        Self::with(lab, bench.daemon, &client, &config(&[SERVICE, server], &options.server_config)?)
    }

    fn with(lab: &Lab, binary: &Path, client: &str, server: &str) -> Result<Self> {
        Ok(Self {
            _service: Service::start(&lab.server, &SockAddr::unix(lab.path("bench.sock"))?)?,
            server: Daemon::server(lab, binary, server)?,
            client: Daemon::client(lab, binary, client)?,
        })
    }

    pub fn way(&self, own_tunnel: bool) -> Result<Way> {
        let line = format!(
            "CONNECT {} bench{}\n",
            self.server.host(),
            if own_tunnel { " tunnel=own" } else { "" }
        );
        Ok(Way { address: SockAddr::unix(&self.client.socket)?, line })
    }

    /// Through the Unix socket API.
    pub(super) fn driver(&self, lab: &Lab) -> Result<Sockets> {
        let mut driver = Sockets::new(lab, self.way(false)?, ())?;
        driver.new_tunnel = self.way(true)?;
        driver.processes = vec![self.client.process.id(), self.server.process.id()];
        Ok(driver)
    }

    pub(super) fn into_driver(self, lab: &Lab) -> Result<Box<dyn Driver>> {
        Ok(Box::new(self.driver(lab)?.keeping(self)))
    }
}

/// TCP into `minimalt forward`, and TCP out of the server's daemon.
pub(super) fn forward(
    bench: &Bench,
    lab: &Lab,
    datapath: Datapath,
    config: &str,
) -> Result<Sockets> {
    let (service, local) = (Service::start(&lab.server, &LOCAL.into())?, format!("tcp:{LOCAL}"));
    let pair = Tunnelled::for_bench(
        bench,
        lab,
        datapath,
        config,
        &format!("service.bench.to = '{local}'"),
    )?;
    let forward =
        pair.client.background(&["forward", &local, &pair.server.host(), "bench"], "forwarding")?;
    let processes = vec![pair.client.process.id(), pair.server.process.id(), forward.id()];
    let mut driver = Sockets::new(lab, Way::tcp(LOCAL), (forward, pair, service))?;
    driver.processes = processes;
    Ok(driver)
}
