//! Where this host can be reached: at its own addresses, those that it advertises, and its relays or
//! access router.

use minimalt_directory::Place;
use minimalt_proto::wire::prefix::Prefix;
use minimalt_proto::{Identity, Target};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::net::SocketAddr;

/// A public port at a relay.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lent {
    /// As it is given to people, with the relay's name if it has one.
    pub place: Place,
    pub addresses: Vec<SocketAddr>,
    /// Another port at which the relay takes TCP for this host.
    pub tcp_port: Option<u16>,
    /// Where the relay sees this host's UDP packets come from.
    pub observed: Option<SocketAddr>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RelayState {
    pub relay: String,
    /// It is kept while the relay is away, since it will lend the same port again.
    pub lent: Option<Lent>,
    pub problem: Option<String>,
}

/// What this host's access router has told it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SiteState {
    pub prefix: Option<Prefix>,
    /// Where callers send first packets.
    pub contact: Option<SocketAddr>,
    pub problem: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Whereabouts {
    pub own: Vec<SocketAddr>,
    /// Each with the addresses that it last had.
    pub advertised: Vec<(Place, Vec<SocketAddr>)>,
    pub tcp_port: Option<u16>,
    /// By the number that their paths have.
    pub relays: BTreeMap<u16, RelayState>,
    /// Set behind an access router. Its own addresses are then given to no one.
    #[serde(default)]
    pub site: Option<SiteState>,
}

fn without_repeats(addresses: impl Iterator<Item = SocketAddr>) -> Vec<SocketAddr> {
    addresses.fold(Vec::new(), |mut kept, address| {
        kept.extend(Some(address).filter(|address| !kept.contains(address)));
        kept
    })
}

impl Whereabouts {
    pub fn advertised_addresses(&self) -> impl Iterator<Item = SocketAddr> {
        self.advertised.iter().flat_map(|(_, addresses)| addresses).copied()
    }

    /// Those of relays that answer are first.
    fn lent(&self) -> impl Iterator<Item = &Lent> {
        let with_problem = |has| self.relays.values().filter(move |it| it.problem.is_some() == has);
        with_problem(false).chain(with_problem(true)).filter_map(|relay| relay.lent.as_ref())
    }

    /// Those that lead to it without a relay.
    fn shown(&self) -> &[SocketAddr] {
        self.site.as_ref().map_or(&self.own, |site| site.contact.as_slice())
    }

    /// The one to give to a caller.
    pub fn best(&self) -> Option<Place> {
        let lent = self.lent().map(|lent| lent.place.clone());
        let advertised = self.advertised.iter().map(|(place, _)| place.clone());
        lent.chain(advertised).chain(self.shown().iter().copied().map(Place::Address)).next()
    }

    /// What goes in its record. A host has a relay because most callers cannot reach its own addresses.
    pub fn target(&self, identity: Identity) -> Target {
        let lent = self.lent().flat_map(|lent| &lent.addresses).copied();
        let own = self.shown().iter().copied().filter(|_| self.advertised.is_empty());
        let addresses = without_repeats(self.advertised_addresses().chain(lent).chain(own.clone()));
        let at_relays =
            self.lent().filter_map(|lent| lent.addresses.first().copied().zip(lent.tcp_port));
        let direct =
            self.advertised_addresses().chain(own).filter_map(|at| Some((at, self.tcp_port?)));
        let tcp_ports = at_relays.chain(direct).filter(|(at, port)| at.port() != *port).collect();
        Target { identity, addresses, tcp_ports }
    }

    /// For a caller that wants to leave a relay. One on the same LAN finds that path first.
    pub fn direct(&self) -> Vec<SocketAddr> {
        let (likely, rest) = self.own.split_at(self.own.len().min(2));
        let public =
            self.advertised_addresses().chain(self.lent().filter_map(|lent| lent.observed));
        without_repeats(likely.iter().copied().chain(public).chain(rest.iter().copied()))
    }
}
