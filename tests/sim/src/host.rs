//! An endpoint with what a daemon adds to it: a clock, a gate and rotating keys.

use crate::Packet;
use crate::Router;
use crate::costs::{Costs, heap_growth, uncounted};
use crate::tokens::{Peer, TokenGate};
use minimalt_proto::Addresses;
use minimalt_proto::limits::MAX_PACKET;
use minimalt_proto::wire::boxing::Version;
use minimalt_proto::wire::header::{FirstFields, GateKey, Header};
use minimalt_proto::wire::prefix::Prefix;
use minimalt_proto::wire::puzzle::Solution;
use minimalt_proto::wire::record::Record;
use minimalt_proto::wire::token::{Token, TokenKeys, TunnelIndex};
use minimalt_proto::{
    Config, Ecn, Endpoint, HostKeys, Origin, PacketSink, Path, Platform, Received, SharedState,
    Time,
};
use minimalt_sodium::{Secret, SigningKey};
use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

/// Keeps what an endpoint sends.
#[derive(Default)]
pub struct Collector {
    pub packets: Vec<(Path, Vec<u8>, Ecn)>,
    sender: Option<SimPlatform>,
}

impl PacketSink for Collector {
    fn reserve(&mut self, path: Path, len: usize) -> &mut [u8] {
        let lags = |sender: &SimPlatform| sender.lock().unpublished;
        assert!(
            !self.sender.as_ref().is_some_and(lags),
            "a packet left before the gate knew an ID"
        );
        // Not zeros, so that a byte left unwritten shows.
        uncounted(|| self.packets.push((path, vec![0xa5; len], Ecn::NotEct)));
        &mut self.packets.last_mut().expect("it was pushed").1
    }

    fn commit(&mut self, len: usize, ecn: Ecn) {
        let (_, bytes, mark) = self.packets.last_mut().expect("a packet was reserved");
        bytes.truncate(len);
        *mark = ecn;
    }

    fn punch(&mut self, path: Path, packet: &[u8], _: bool) {
        // An empty one only opens a NAT, and there is none here.
        if !packet.is_empty() {
            uncounted(|| self.packets.push((path, packet.into(), Ecn::NotEct)));
        }
    }
}

struct HostState {
    rng: fastrand::Rng,
    keys: Option<Arc<HostKeys>>,
    addresses: Vec<IpAddr>,
    port: u16,
    /// With the peer of each.
    ids: HashMap<GateKey, Peer>,
    unpublished: bool,
    max_packet: usize,
    tokens: Option<TokenGate>,
    router: Option<Router>,
    /// Every secret key that it has drawn.
    secrets: Vec<[u8; 32]>,
}

#[derive(Clone)]
struct SimPlatform(Arc<Mutex<HostState>>);

impl SimPlatform {
    fn lock(&self) -> MutexGuard<'_, HostState> {
        self.0.lock().expect("a panic ends the simulation")
    }

    fn new_endpoint(&self, config: &Config, now: Time) -> (Endpoint, Arc<SharedState>) {
        let (shared, platform) =
            (Arc::new(SharedState::new(config, 1, now)), Box::new(self.clone()));
        (Endpoint::for_worker(config.clone(), platform, now, shared.clone(), 0), shared)
    }
}

impl Platform for SimPlatform {
    fn fill_random(&mut self, bytes: &mut [u8]) {
        let mut state = self.lock();
        state.rng.fill(bytes);
        uncounted(|| state.secrets.extend(<[u8; 32]>::try_from(&*bytes)));
    }

    fn host_keys(&self) -> Option<Arc<HostKeys>> {
        self.lock().keys.clone()
    }

    fn source_for(&mut self, remote: SocketAddr) -> Option<IpAddr> {
        self.lock().addresses.iter().copied().find(|own| own.is_ipv6() == remote.is_ipv6())
    }

    fn port(&self) -> u16 {
        self.lock().port
    }

    fn direct_addresses(&self) -> Vec<SocketAddr> {
        let state = self.lock();
        state.addresses.iter().map(|ip| SocketAddr::new(*ip, state.port)).collect()
    }

    fn claim(&mut self, key: GateKey, peer: SocketAddr) -> bool {
        self.lock().unpublished = true;
        let ids = &mut self.lock().ids;
        !ids.contains_key(&key) && uncounted(|| ids.insert(key, Peer::Address(peer))).is_none()
    }

    fn publish(&mut self) {
        self.lock().unpublished = false;
    }

    fn update(&mut self, key: GateKey, peer: SocketAddr, _: bool) {
        *self.lock().ids.get_mut(&key).expect("only a claimed ID is updated") = Peer::Address(peer);
    }

    fn update_prefix(&mut self, key: GateKey, peer: Prefix) {
        *self.lock().ids.get_mut(&key).expect("only a claimed ID is updated") = Peer::Prefix(peer);
    }

    fn release(&mut self, key: GateKey) {
        assert!(self.lock().ids.remove(&key).is_some(), "an unclaimed ID was released");
    }

    fn max_packet(&mut self, _: Path) -> usize {
        self.lock().max_packet
    }

    fn token_keys(&self) -> Option<TokenKeys> {
        self.lock().tokens.as_ref().map(|gate| gate.keys)
    }

    fn new_tunnel_index(&mut self) -> Option<TunnelIndex> {
        uncounted(|| self.lock().tokens.as_mut().map(TokenGate::new_tunnel_index))
    }

    fn is_routed(&self, path: Path) -> bool {
        self.lock().router.is_some() && path.leaves_subnet()
    }

    fn has_spare_addresses(&self) -> bool {
        self.lock().router.as_ref().is_some_and(|router| !router.is_dry)
    }

    fn take_addresses(&mut self, count: usize) -> Option<Addresses> {
        uncounted(|| self.lock().router.as_mut().map(|router| router.take_addresses(count)))
    }
}

impl HostState {
    fn restart(&mut self, config: &Config, now: Time) {
        self.ids.clear();
        self.tokens = config.uses_one_time_ids().then(|| TokenGate::new(&mut self.rng, now));
    }

    fn admits(&mut self, packet: &Packet) -> bool {
        let gated = Token::of(&packet.bytes).zip(self.tokens.as_mut());
        gated.is_none_or(|(token, gate)| gate.admits(&token, packet.from, &self.ids))
    }
}

pub struct Host {
    pub endpoint: Endpoint,
    pub config: Config,
    /// As the other host sees it.
    pub address: SocketAddr,
    /// While suspended or down, it hears and does nothing.
    pub asleep_until: Time,
    /// Its daemon is dead, and its kernel answers with ICMP.
    pub port_is_closed: bool,
    /// How much faster than true time its clock runs.
    pub drift_ppm: u64,
    /// The date that it believes it is.
    pub wall: Duration,
    /// Makes its gate demand puzzles.
    pub puzzle_bits: Option<u8>,
    /// Its packets seem to be read by another worker, so its tunnels keep leaving and arriving.
    pub migrates: bool,
    pub identity: Option<(SigningKey, Vec<Version>)>,
    pub(crate) costs: Costs,
    shared: Arc<SharedState>,
    platform: SimPlatform,
    restarting: bool,
    maintain_at: Time,
}

impl Host {
    pub fn new(
        config: Config,
        address: SocketAddr,
        identity: Option<(SigningKey, Vec<Version>)>,
        rng: fastrand::Rng,
    ) -> Self {
        let mut state = HostState {
            rng,
            keys: None,
            addresses: vec![address.ip()],
            port: address.port(),
            ids: HashMap::new(),
            unpublished: false,
            max_packet: MAX_PACKET,
            tokens: None,
            router: None,
            secrets: Vec::new(),
        };
        state.restart(&config, Time::ZERO);
        let platform = SimPlatform(Arc::new(Mutex::new(state)));
        let (endpoint, shared) = platform.new_endpoint(&config, Time::ZERO);
        Self {
            endpoint,
            shared,
            config,
            address,
            asleep_until: Time::ZERO,
            port_is_closed: false,
            costs: Costs::default(),
            drift_ppm: 0,
            wall: Duration::from_secs(1_800_000_000),
            puzzle_bits: None,
            migrates: false,
            identity,
            platform,
            restarting: true,
            maintain_at: Time::ZERO,
        }
    }

    fn clock(&self, now: Time) -> Time {
        now + Duration::from_nanos(now.as_nanos() / 1000 * self.drift_ppm / 1000)
    }

    /// A true time by which the clock shows `reading`.
    fn when(&self, reading: Time) -> Time {
        let nanos =
            u128::from(reading.as_nanos()) * 1_000_000 / u128::from(1_000_000 + self.drift_ppm);
        let slack = Duration::from_nanos(if self.drift_ppm > 0 && nanos > 0 { 10 } else { 0 });
        Time::from_nanos(nanos as u64) + slack
    }

    pub fn endpoint_at(&mut self, now: Time) -> &mut Endpoint {
        self.endpoint.set_time(self.clock(now));
        &mut self.endpoint
    }

    pub fn source(&self, local: IpAddr) -> SocketAddr {
        SocketAddr::new(local, self.address.port())
    }

    pub fn secrets(&self) -> Vec<Secret> {
        self.platform
            .lock()
            .secrets
            .iter()
            .map(|drawn| Secret::filled_by(|bytes| *bytes = *drawn))
            .collect()
    }

    /// What a directory would hold for it now.
    pub fn record(&self) -> Record {
        let keys = self.platform.host_keys().expect("it serves, and has started");
        Record::verify(keys.signed_record()).expect("it signs its own record")
    }

    /// Makes every token that it has issued worthless.
    pub fn lose_token_keys(&mut self) {
        let HostState { tokens, rng, .. } = &mut *self.platform.lock();
        let gate = tokens.as_mut().expect("it uses one-time IDs");
        gate.rotate(rng);
        gate.rotate(rng);
    }

    pub fn collector(&self) -> Collector {
        Collector { packets: Vec::new(), sender: Some(self.platform.clone()) }
    }

    pub fn claimed_ids(&self) -> usize {
        self.platform.lock().ids.len()
    }

    /// `heap` is what the calls since the last check have allocated.
    pub(crate) fn check_costs(&mut self, heap: i64, now: Time) {
        self.costs.heap += heap;
        self.costs.check(&self.endpoint, &self.config, self.claimed_ids(), now);
    }

    pub fn wake_at(&self) -> Time {
        let rotation = self.platform.host_keys().map_or(Time::NEVER, |keys| keys.rotate_at());
        let due = if self.restarting { Time::ZERO } else { self.endpoint.deadline().min(rotation) };
        self.when(due).max(self.asleep_until)
    }

    /// Its configuration must say so too.
    pub(crate) fn set_router(&mut self, router: Router) {
        self.platform.lock().router = Some(router);
    }

    /// `None` if it has no access router.
    pub fn with_router<T>(&self, act: impl FnOnce(&mut Router) -> T) -> Option<T> {
        self.platform.lock().router.as_mut().map(act)
    }

    /// Its access router comes back with new keys.
    pub fn restart_router(&mut self, now: Time) {
        if self.with_router(Router::restart).is_some() && self.tick(now) {
            self.costs.heap += heap_growth(|| self.endpoint.router_restarted());
        }
    }

    pub fn restart(&mut self, at: Time) {
        (self.restarting, self.asleep_until) = (true, at);
    }

    /// The snapshots of its endpoint and of its shared state.
    pub fn save(&self) -> [Vec<u8>; 2] {
        [self.endpoint.save(), self.shared.save()].map(|bytes| bytes.expect("it encodes").to_vec())
    }

    /// Goes on as a new process that has nothing but these.
    pub fn restore(&mut self, [endpoint, shared]: &[Vec<u8>; 2], now: Time) {
        self.platform.lock().ids.clear();
        let (successor, state) = self.platform.new_endpoint(&self.config, self.clock(now));
        std::mem::replace(&mut self.endpoint, successor).erase();
        self.shared = state;
        self.costs.heap = heap_growth(|| {
            self.endpoint.restore(endpoint).and(self.shared.restore(shared)).expect("it decodes")
        });
    }

    pub fn take_over(&mut self, now: Time) {
        let ids = self.claimed_ids();
        self.restore(&self.save(), now);
        assert_eq!(self.claimed_ids(), ids, "the successor's gate lacks an ID");
    }

    /// One that it can send from, but that nothing reaches.
    pub fn add_address(&mut self, address: IpAddr) {
        self.platform.lock().addresses.push(address);
    }

    /// Changes the MTU of its link.
    pub fn set_max_packet(&mut self, len: usize, now: Time) {
        self.platform.lock().max_packet = len;
        self.endpoint_at(now).network_changed(false);
    }

    pub(crate) fn set_addresses(&mut self, addresses: &[SocketAddr], now: Time) {
        self.platform.lock().addresses = addresses.iter().map(SocketAddr::ip).collect();
        self.endpoint_at(now).network_changed(false);
    }

    pub fn move_to(&mut self, address: SocketAddr, now: Time) {
        self.address = address;
        self.platform.lock().addresses = vec![address.ip()];
        self.endpoint_at(now).network_changed(false);
    }

    /// Brings the host up to date. False if it is asleep.
    pub fn tick(&mut self, now: Time) -> bool {
        if now < self.asleep_until {
            return false;
        }
        let clock = self.clock(now);
        let ephemeral = || Secret::filled_by(|bytes| self.platform.clone().fill_random(bytes));
        let keys = match (&self.identity, self.platform.host_keys()) {
            (Some((key, versions)), _) if self.restarting => {
                let interval = self.config.ephemeral_interval;
                let keys =
                    HostKeys::new(key.clone(), versions, interval, ephemeral(), clock, self.wall);
                Some(keys.offering(&self.config))
            }
            (_, Some(keys)) if clock >= keys.rotate_at() => {
                Some(keys.rotated(ephemeral(), clock, self.wall))
            }
            _ => None,
        };
        if std::mem::take(&mut self.restarting) && now > Time::ZERO {
            self.platform.lock().restart(&self.config, clock);
            self.costs = Costs::default();
            (self.endpoint, self.shared) = self.platform.new_endpoint(&self.config, clock);
        }
        self.endpoint.set_time(clock);
        if let Some(keys) = keys {
            self.platform.lock().keys = Some(Arc::new(keys));
            self.maintain_at = now;
        }
        if now >= self.maintain_at {
            self.costs.heap += heap_growth(|| self.endpoint.maintain());
            let HostState { tokens, rng, .. } = &mut *self.platform.lock();
            tokens.iter_mut().for_each(|gate| gate.tick(rng, clock));
            self.maintain_at = now + Duration::from_secs(1);
        }
        true
    }

    /// Returns the gate's puzzle, if it poses one.
    pub fn receive(&mut self, packet: &Packet, now: Time) -> Option<Packet> {
        if !self.tick(now) || !self.platform.lock().admits(packet) {
            return None;
        }
        let (path, mut bytes) = (packet.path(), packet.bytes.clone());
        let from = Origin { path, ecn: packet.ecn, reader: self.migrates.then_some(1) };
        let mut is_new = self.endpoint.needs_key_agreement(&bytes);
        if !is_new {
            self.costs.heap += heap_growth(|| {
                is_new = self.endpoint.receive(from, &mut bytes) == Received::IdCollision;
            });
        }
        let header = Header::parse(&bytes).filter(|_| is_new)?;
        if let Some(bits) = self.puzzle_bits {
            let wanted = Solution::for_sender(&[7; 16], header.id, packet.from, bits, 0);
            if FirstFields::read(&bytes).solution != Some(wanted) {
                let bytes = wanted.puzzle().to_packet(header.id).to_vec();
                return Some(Packet {
                    from: packet.to,
                    to: packet.from,
                    bytes,
                    ecn: Ecn::NotEct,
                    by_tcp: packet.by_tcp,
                    sent: now,
                    outside: None,
                });
            }
        }
        self.costs.admitted += 1;
        self.costs.heap += heap_growth(|| self.endpoint.receive_first(from, &mut bytes));
        None
    }
}
