//! Which host carries each destination.

use crate::commands::forward::check_destination;
use anyhow::{Context, Result, bail, ensure};
use ipnet::IpNet;
use std::net::IpAddr;
use std::str::FromStr;

pub(super) fn prefix(text: &str) -> Result<IpNet> {
    let parsed = text.parse::<IpNet>().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    let prefix = parsed
        .ok()
        .with_context(|| format!("{text:?} is no address or prefix, such as 10.0.0.0/8"))?;
    // Guessing between the one host and its whole network would be wrong half the time.
    ensure!(
        prefix == prefix.trunc(),
        "{prefix} has host bits set; the network is {}",
        prefix.trunc()
    );
    Ok(prefix)
}

#[derive(Debug, Clone)]
pub(super) struct Route {
    prefix: IpNet,
    pub host: String,
    pub service: Option<String>,
    /// The host is a gateway, which must be told the destination.
    pub is_exit: bool,
}

impl FromStr for Route {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (network, to) = text.split_once('=').context("a route is PREFIX=HOST[/SERVICE]")?;
        let (host, service) = to.split_once('/').map_or((to, None), |(to, name)| (to, Some(name)));
        check_destination(host, service)?;
        let service = service.map(Into::into);
        Ok(Self { prefix: prefix(network)?, host: host.into(), service, is_exit: false })
    }
}

/// The longest prefixes come first.
pub(super) struct Routes(Vec<Route>);

impl Routes {
    pub fn new(via: Vec<Route>, mut routes: Vec<Route>) -> Result<Self> {
        routes.extend(via.into_iter().map(|route| Route { is_exit: true, ..route }));
        routes.sort_by_key(|route| (std::cmp::Reverse(route.prefix.prefix_len()), route.prefix));
        if let Some(pair) = routes.windows(2).find(|pair| pair[0].prefix == pair[1].prefix) {
            bail!("{} has two routes\n  fix: remove one", pair[0].prefix);
        }
        Ok(Self(routes))
    }

    pub fn find(&self, address: IpAddr) -> Option<&Route> {
        self.0.iter().find(|route| route.prefix.contains(&address))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn routes(texts: &[&str]) -> Result<Routes> {
        Routes::new(Vec::new(), texts.iter().map(|text| text.parse()).collect::<Result<_>>()?)
    }

    #[test]
    fn longest_prefix_wins() {
        let routes = routes(&["10.0.0.0/8=wide", "10.0.0.5=one/web", "::/0=six"]).unwrap();
        let host = |address: &str| routes.find(address.parse().unwrap()).map(|route| &*route.host);
        let found = ["10.0.0.5", "10.0.0.6", "fd00::1", "11.0.0.1"].map(host);
        assert_eq!(found, [Some("one"), Some("wide"), Some("six"), None]);
    }

    #[test]
    fn mistaken_routes_are_refused() {
        for bad in ["10.0.0.0/8", "10.0.0.1/8=a", "x=a", "10.0.0.0/8=", "::1=a/b c", "::1=k@a"] {
            assert!(routes(&[bad]).is_err(), "{bad}");
        }
        assert!(routes(&["10.0.0.0/8=a", "11.0.0.0/8=a", "10.0.0.0/8=b"]).is_err());
    }
}
