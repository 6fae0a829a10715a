//! The relay role: lends each host a port, the same one every time.

use super::callers::Callers;
use super::lease::{Lease, SavedLease, Totals};
use crate::engine::relay_wire::{MAX_PUBLIC_ADDRESSES, Message, Terms};
use crate::engine::tcp::{TcpAcceptor, Terminal, bind_tcp};
use crate::engine::{Link, OnDatagram, Sender, Whereabouts};
use arc_swap::ArcSwap;
use foldhash::HashMap;
use minimalt_io::Udp;
use minimalt_proto::{Identity, RateLimiter};
use minimalt_rpc::Code;
use parking_lot::Mutex;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;
use tokio::net::TcpListener;
use tokio::runtime::Handle;

const MAX_HOSTS: usize = 1024;
/// Ports that are tried for one host, when other programs have its own.
const MAX_TRIES: usize = 64;
/// A port is kept for one or two of these after its host has gone, so that callers carry on if it returns.
const GRACE: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct RelaySettings {
    pub ports: RangeInclusive<u16>,
    rate: RateLimiter,
    /// The port of each host that is listed by key, and the reverse.
    reserved: HashMap<Identity, u16>,
    owners: HashMap<u16, Identity>,
}

impl RelaySettings {
    /// Of `listed` hosts that want the same port, the earlier gets it, so one that is added at the end
    /// moves no other.
    pub fn new(
        ports: RangeInclusive<u16>,
        packets_per_second: u32,
        listed: impl Iterator<Item = Identity>,
    ) -> Self {
        let rate = RateLimiter::per_second(packets_per_second, (packets_per_second / 10).max(100));
        let mut settings =
            Self { ports, rate, reserved: HashMap::default(), owners: HashMap::default() };
        for host in listed.take(settings.ports.len()) {
            let port = settings.ports_for(host).next();
            if let Some(port) = port {
                settings.reserved.insert(host, port);
                settings.owners.insert(port, host);
            }
        }
        settings
    }

    /// The ports that a host may have, its own first.
    fn ports_for(&self, host: Identity) -> impl Iterator<Item = u16> {
        let digest: [u8; 16] = minimalt_sodium::hash("minimalt relay port", &[&host.0]);
        let start =
            (u128::from_be_bytes(digest) % self.ports.len() as u128) as u16 + self.ports.start();
        let all = (start..=*self.ports.end()).chain(*self.ports.start()..start);
        self.reserved
            .get(&host)
            .copied()
            .into_iter()
            .chain(all.filter(|port| !self.owners.contains_key(port)))
    }
}

pub struct RelayCounts {
    pub hosts: Vec<(Identity, u16)>,
    pub forwarded: u64,
    pub dropped: u64,
}

pub struct Relay {
    /// Lent ports are bound to this address.
    ip: IpAddr,
    tcp: Arc<TcpAcceptor>,
    whereabouts: Arc<ArcSwap<Whereabouts>>,
    leases: Mutex<HashMap<Identity, Arc<Lease>>>,
    totals: Arc<Totals>,
    runtime: Handle,
}

impl Relay {
    /// Call inside a tokio runtime.
    pub fn new(
        ip: IpAddr,
        tcp: Arc<TcpAcceptor>,
        whereabouts: Arc<ArcSwap<Whereabouts>>,
    ) -> Arc<Self> {
        let (leases, totals) = Default::default();
        Arc::new(Self { ip, tcp, whereabouts, leases, totals, runtime: Handle::current() })
    }

    /// Cuts off the hosts that may no longer use it, which are all if there are no settings.
    pub fn review(&self, settings: Option<&RelaySettings>, is_allowed: impl Fn(&Identity) -> bool) {
        for (host, lease) in self.leases.lock().iter() {
            match settings.filter(|_| is_allowed(host)) {
                Some(settings) => lease.set_rate(settings.rate),
                None => lease.link().end(Code::Denied.because("it is no longer allowed")),
            }
        }
    }

    pub fn counts(&self) -> RelayCounts {
        let leases = self.leases.lock();
        let present = leases.iter().filter(|(_, lease)| !lease.link().has_ended());
        let mut hosts = Vec::from_iter(present.map(|(host, lease)| (*host, lease.port)));
        hosts.sort();
        let Totals { forwarded, dropped } = &*self.totals;
        RelayCounts { hosts, forwarded: forwarded.load(Relaxed), dropped: dropped.load(Relaxed) }
    }

    pub fn save(&self) -> io::Result<Vec<SavedLease>> {
        self.leases.lock().iter().map(|(host, lease)| lease.save(*host)).collect()
    }

    /// Keeps the ports and callers of a predecessor's hosts, which call again at once.
    pub fn restore(
        self: &Arc<Self>,
        saved: Vec<SavedLease>,
        settings: &RelaySettings,
    ) -> io::Result<()> {
        for saved in saved {
            let host = saved.host;
            let lease = Lease::restore(saved, settings.rate, self.totals.clone(), &self.tcp)?;
            self.leases.lock().insert(host, lease.clone());
            self.runtime.spawn(self.clone().run(host, lease));
        }
        Ok(())
    }

    /// Where a TCP connection for this UDP port belongs, if that is a lent one.
    pub fn terminal(&self, port: u16) -> Option<Weak<dyn Terminal>> {
        self.leases
            .lock()
            .values()
            .find(|lease| lease.port == port)
            .map(|lease| Arc::downgrade(lease) as _)
    }

    fn bind(
        &self,
        settings: &RelaySettings,
        host: Identity,
    ) -> io::Result<(Udp, Option<std::net::TcpListener>)> {
        let takes_tcp = self.whereabouts.load().tcp_port.is_some();
        for port in settings.ports_for(host).take(MAX_HOSTS + MAX_TRIES) {
            let address = SocketAddr::new(self.ip, port);
            match Udp::bind(address, false) {
                // The address must not change for want of its TCP port.
                Ok(udp) => return Ok((udp, takes_tcp.then(|| bind_tcp(address).ok()).flatten())),
                Err(error) if error.kind() == ErrorKind::AddrInUse => {}
                Err(error) => return Err(error),
            }
        }
        Err(io::Error::other("no port of `relay_ports` is free"))
    }

    /// Gives a host its port. The caller attaches the link to the host's connection.
    pub fn lend(
        self: &Arc<Self>,
        settings: &RelaySettings,
        host: Identity,
    ) -> io::Result<(Link, OnDatagram)> {
        let mut leases = self.leases.lock();
        if !leases.contains_key(&host) {
            if leases.len() >= MAX_HOSTS {
                return Err(io::Error::other(format!("it has {MAX_HOSTS} hosts")));
            }
            let (callers, sockets) = (Callers::new(&host), self.bind(settings, host)?);
            let lease = Arc::new(Lease::new(callers, sockets, settings.rate, self.totals.clone()));
            leases.insert(host, lease.clone());
            self.runtime.spawn(self.clone().run(host, lease));
        }
        let (lease, link) = (leases[&host].clone(), Link::default());
        lease.set_link(link.clone()).end(Code::Busy.because("its host has called again"));
        let (relay, replies) = (self.clone(), link.clone());
        let on_datagram = move |Sender { path, .. }, function, payload: &[u8]| match Message::parse(
            function, payload,
        ) {
            Ok(Message::Packet { caller, by_tcp, packet }) => {
                lease.pass_to_caller(caller, by_tcp, packet)
            }
            Ok(Message::Hello) => {
                let (function, payload) =
                    Message::Lease(relay.terms(lease.port, path.remote)).encode();
                replies.send(function, payload);
            }
            _ => _ = relay.totals.dropped.fetch_add(1, Relaxed),
        };
        Ok((link, Box::new(on_datagram)))
    }

    fn terms(&self, port: u16, observed: SocketAddr) -> Terms {
        let own = self.whereabouts.load();
        let public = own.advertised_addresses().map(|at| SocketAddr::new(at.ip(), port));
        let public = public.take(MAX_PUBLIC_ADDRESSES).collect();
        Terms { port, tcp_port: own.tcp_port.unwrap_or(0), observed, public }
    }

    async fn run(self: Arc<Self>, host: Identity, lease: Arc<Lease>) {
        let terminal: Weak<dyn Terminal> = Arc::downgrade(&lease) as _;
        let accept = async {
            let watched = |listener: &std::net::TcpListener| {
                listener.try_clone().and_then(TcpListener::from_std).ok()
            };
            match lease.listener.as_ref().and_then(watched) {
                Some(listener) => self.tcp.clone().serve(listener, move |_| terminal.clone()).await,
                None => std::future::pending().await,
            }
        };
        let expire = async {
            loop {
                let link = lease.link();
                let had_ended = link.has_ended();
                tokio::time::sleep(GRACE).await;
                lease.forget_icmp_errors();
                if had_ended && lease.link().has_ended() {
                    return;
                }
            }
        };
        tokio::select! { _ = lease.read_udp() => {}, () = accept => {}, () = expire => {} }
        // The port is closed under the lock, so that a host that returns now finds it free.
        let mut leases = self.leases.lock();
        lease.link().end(Code::Busy.because("its port has been closed"));
        drop((leases.remove(&host), lease));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn listed_hosts_have_ports_of_their_own_which_later_ones_do_not_move() {
        let hosts = |count| (0..count).map(|index| Identity([index; 32]));
        let [few, many] = [8, 16].map(|count| RelaySettings::new(100..=115, 1, hosts(count)));
        assert_eq!(many.owners.len(), 16);
        assert!(hosts(8).all(|host| few.ports_for(host).next() == many.ports_for(host).next()));
        assert_eq!(many.ports_for(Identity([99; 32])).next(), None);
    }
}
