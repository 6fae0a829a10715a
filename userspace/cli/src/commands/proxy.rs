//! What `socks` and `gateway` share: carrying a program's connection to a destination that it chose.

use super::local::Local;
use anyhow::Result;
use minimalt_client::{Client, Dial};
use minimalt_daemon::proxy::{Destination, Router, Way};
use std::path::PathBuf;

pub struct Proxy {
    pub(super) client: Client,
    pub(super) router: Router,
    /// Everything but the host and service.
    pub(super) template: Dial,
}

impl Proxy {
    pub fn new(client: Client, template: Dial, seen_file: Option<PathBuf>) -> Result<Self> {
        Ok(Self { client, router: Router::new(seen_file)?, template })
    }

    pub(super) fn dial(&self, host: &str, service: impl ToString) -> Dial {
        Dial { host: host.into(), service: service.to_string(), ..self.template.clone() }
    }

    pub(super) async fn choose(&self, to: &Destination) -> Result<Way> {
        self.router.choose(to, self.client.is_known(&to.host)).await
    }

    pub(super) async fn call(&self, mut local: Local, dial: Dial) -> Result<()> {
        let mut first = Vec::new();
        local.imminent_input(&mut first).await?;
        local.call(&self.client, &dial, first).await
    }

    pub(super) async fn carry(&self, local: Local, to: &Destination, way: Way) -> Result<()> {
        match way {
            Way::Tunnel => self.call(local, self.dial(&to.host, to.port)).await,
            Way::Plain(dialled) => local.join_plain(Local::Tcp(dialled.stream)).await,
        }
    }
}
