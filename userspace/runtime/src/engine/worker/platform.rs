//! The real world, as one worker's endpoint sees it.

use crate::engine::site::Site;
use crate::engine::{Node, Whereabouts};
use arc_swap::{ArcSwap, ArcSwapOption};
use foldhash::HashMap;
use minimalt_io::{Routes, Steering, TunnelTable};
use minimalt_proto::limits::MAX_PACKET;
use minimalt_proto::wire::header::GateKey;
use minimalt_proto::wire::prefix::Prefix;
use minimalt_proto::wire::token::{TokenKeys, TunnelIndex};
use minimalt_proto::{Addresses, HostKeys, Path, Platform};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

const MAX_POOLED_DRAW: usize = 16;
const MAX_CACHED_SOURCES: usize = 65_536;

pub(super) struct WorkerPlatform {
    steering: Arc<Steering>,
    host_keys: Arc<ArcSwapOption<HostKeys>>,
    whereabouts: Arc<ArcSwap<Whereabouts>>,
    site: Option<Arc<Site>>,
    /// The worker settles it once each turn's packets have left.
    pub table: TunnelTable,
    bound: IpAddr,
    routes: Routes,
    /// The local address for each remote one. The worker clears it when the network changes.
    pub sources: HashMap<SocketAddr, IpAddr>,
    random: [u8; 256],
    random_left: usize,
}

impl WorkerPlatform {
    pub fn new<C: Send + 'static>(node: &Node<C>, table: TunnelTable, routes: Routes) -> Self {
        Self {
            steering: node.steering.clone(),
            host_keys: node.host_keys.clone(),
            whereabouts: node.whereabouts.clone(),
            site: node.site.clone(),
            bound: node.address().ip(),
            table,
            routes,
            sources: HashMap::default(),
            random: [0; 256],
            random_left: 0,
        }
    }
}

impl Platform for WorkerPlatform {
    fn fill_random(&mut self, bytes: &mut [u8]) {
        // Keys are drawn afresh. The small draws of every tunnel share a system call.
        if bytes.len() > MAX_POOLED_DRAW {
            return minimalt_sodium::fill_random(bytes);
        }
        if self.random_left < bytes.len() {
            minimalt_sodium::fill_random(&mut self.random);
            self.random_left = self.random.len();
        }
        self.random_left -= bytes.len();
        let drawn = &mut self.random[self.random_left..][..bytes.len()];
        bytes.copy_from_slice(drawn);
        minimalt_sodium::wipe(drawn);
    }

    fn host_keys(&self) -> Option<Arc<HostKeys>> {
        self.host_keys.load_full()
    }

    fn source_for(&mut self, remote: SocketAddr) -> Option<IpAddr> {
        let sources = &mut self.sources;
        if let Some(source) = sources.get(&remote) {
            return Some(*source);
        }
        let bound = SocketAddr::new(self.bound, self.steering.port());
        let source = self.routes.source_for(bound, remote)?;
        // The router knows this host by one address, which need not be the kernel's choice.
        let routed = self.site.as_ref().filter(|site| site.is_routed(Path::udp(source, remote)));
        let source = routed.and_then(|site| site.own_address()).unwrap_or(source);
        if sources.len() >= MAX_CACHED_SOURCES {
            sources.clear();
        }
        sources.insert(remote, source);
        Some(source)
    }

    fn port(&self) -> u16 {
        self.steering.port()
    }

    fn direct_addresses(&self) -> Vec<SocketAddr> {
        self.whereabouts.load().direct()
    }

    fn claim(&mut self, key: GateKey, peer: SocketAddr) -> bool {
        self.table.claim(key, peer)
    }

    fn publish(&mut self) {
        self.table.publish();
    }

    fn update(&mut self, key: GateKey, peer: SocketAddr, throttled: bool) {
        self.table.update(key, peer, throttled);
    }

    fn update_prefix(&mut self, key: GateKey, peer: Prefix) {
        self.table.update_prefix(key, peer);
    }

    fn release(&mut self, key: GateKey) {
        self.table.release(key);
    }

    fn max_packet(&mut self, path: Path) -> usize {
        // The route's MTU could tell a peer that an error it forged was for this host.
        if self.is_routed(path) {
            return MAX_PACKET;
        }
        Routes::max_packet(path).unwrap_or(MAX_PACKET).min(self.steering.max_packet())
    }

    fn token_keys(&self) -> Option<TokenKeys> {
        self.table.token_keys()
    }

    fn new_tunnel_index(&mut self) -> Option<TunnelIndex> {
        Some(self.table.new_tunnel_index())
    }

    fn is_routed(&self, path: Path) -> bool {
        self.site.as_ref().is_some_and(|site| site.is_routed(path))
    }

    fn has_spare_addresses(&self) -> bool {
        self.site.as_ref().is_some_and(|site| site.has_spare())
    }

    fn take_addresses(&mut self, count: usize) -> Option<Addresses> {
        self.site.as_ref()?.take(minimalt_io::now(), count)
    }
}
