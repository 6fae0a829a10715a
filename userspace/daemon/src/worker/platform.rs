//! The real world, as one worker's endpoint sees it.

use crate::shared::Shared;
use foldhash::HashMap;
use minimalt_datapath::TunnelTable;
use minimalt_proto::wire::header::{GateKey, TunnelId};
use minimalt_proto::wire::token::{Slot, TokenKeys};
use minimalt_proto::{HostKeys, Platform};
use std::cell::RefCell;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::rc::Rc;
use std::sync::Arc;

const MAX_POOLED_DRAW: usize = 16;
const MAX_CACHED_SOURCES: usize = 65_536;

/// The local address for each remote one. The worker clears it when the network changes.
pub(super) type SourceCache = Rc<RefCell<HashMap<IpAddr, IpAddr>>>;

/// The worker settles it once each turn's packets have left.
pub(super) type SharedTable = Rc<RefCell<TunnelTable>>;

pub(super) struct WorkerPlatform {
    shared: Arc<Shared>,
    table: SharedTable,
    bound: IpAddr,
    sources: SourceCache,
    random: [u8; 256],
    random_left: usize,
}

impl WorkerPlatform {
    pub fn new(
        shared: Arc<Shared>,
        table: SharedTable,
        bound: IpAddr,
        sources: SourceCache,
    ) -> Self {
        Self { table, shared, bound, sources, random: [0; 256], random_left: 0 }
    }

    /// Connecting a UDP socket sends nothing, and makes the kernel choose the source.
    fn ask_kernel(&self, remote: SocketAddr) -> io::Result<IpAddr> {
        let both_families = self.bound.is_ipv6() && self.bound.is_unspecified();
        let bound = if both_families && remote.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            self.bound
        };
        let socket = UdpSocket::bind((bound, 0))?;
        socket.connect(remote)?;
        Ok(socket.local_addr()?.ip())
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
        self.shared.host_keys.load_full()
    }

    fn source_for(&mut self, remote: SocketAddr) -> Option<IpAddr> {
        let mut sources = self.sources.borrow_mut();
        if let Some(source) = sources.get(&remote.ip()) {
            return Some(*source);
        }
        let source = self.ask_kernel(remote).ok().filter(|source| !source.is_unspecified())?;
        if sources.len() >= MAX_CACHED_SOURCES {
            sources.clear();
        }
        sources.insert(remote.ip(), source);
        Some(source)
    }

    fn claim(&mut self, key: GateKey, peer: SocketAddr) -> bool {
        self.table.borrow_mut().claim(key, peer)
    }

    fn publish(&mut self) {
        self.table.borrow_mut().publish();
    }

    fn update(&mut self, key: GateKey, peer: SocketAddr, throttled: bool) {
        self.table.borrow_mut().update(key, peer, throttled);
    }

    fn release(&mut self, key: GateKey) {
        self.table.borrow_mut().release(key);
    }

    fn other_owner(&self, id: TunnelId) -> Option<usize> {
        self.table.borrow().other_owner(id)
    }

    fn token_keys(&self) -> Option<TokenKeys> {
        self.table.borrow().token_keys()
    }

    fn new_slot(&mut self) -> Option<Slot> {
        Some(self.table.borrow().new_slot())
    }
}
