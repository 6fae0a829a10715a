//! How a client leaves a relay or TCP. It probes the better paths while the old one carries the
//! traffic, and moves only when one has answered.

use crate::context::Context;
use crate::limits::{MAX_DIRECT_ADDRESSES, MAX_PUNCH_ADDRESSES, MAX_UPGRADE_IDS};
use crate::platform::Remote;
use crate::probe::{Probe, Purpose, by_udp};
use crate::transport::max_backoff;
use crate::tunnel::Core;
use crate::wire::address::{self, ADDRESS_LEN};
use crate::wire::codec::Writer;
use crate::wire::frame::{Frame, MAX_SMALL_FRAME};
use crate::wire::header::TunnelId;
use crate::{Target, Time, Via};
use arrayvec::ArrayVec;
use serde::{Deserialize, Serialize};
use std::net::SocketAddr;
use std::time::Duration;

const FIRST_INTERVAL: Duration = Duration::from_millis(300);
/// So many keep that interval, since each needs four packets to get through.
const QUICK_ROUNDS: u32 = 6;
/// Rounds come at least this often at first, and ever more seldom as they go on failing.
const EARLY_CEILING: Duration = Duration::from_secs(2);
/// The IDs that are left for a target's addresses, after the server's own, its punch and that punch's source.
const MAX_LISTED: usize = MAX_UPGRADE_IDS - MAX_DIRECT_ADDRESSES - 2;
const STABLE_AFTER: Duration = Duration::from_secs(10);
const FIRST_HOLD_DOWN: Duration = Duration::from_secs(1);
const MAX_DOUBLINGS: u8 = 6;

/// Keeps a path that answers probes and then fails from being taken again and again.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct HoldDown {
    pub until: Time,
    stable_at: Time,
    failures: u8,
}

impl HoldDown {
    pub fn on_upgrade(&mut self, now: Time) {
        self.stable_at = now + STABLE_AFTER;
    }

    pub fn on_fallback(&mut self, now: Time) {
        match std::mem::take(&mut self.stable_at) {
            Time::ZERO => {}
            stable_at if now >= stable_at => self.failures = 0,
            _ => {
                self.until = now + FIRST_HOLD_DOWN * (1 << self.failures);
                self.failures = MAX_DOUBLINGS.min(self.failures + 1);
            }
        }
    }
}

#[derive(Serialize, Deserialize)]
struct PunchRequest {
    probe: TunnelId,
    is_first: bool,
    addresses: ArrayVec<[u8; ADDRESS_LEN], MAX_PUNCH_ADDRESSES>,
}

/// It exists while the tunnel's path is relayed or TCP.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Upgrade {
    pub is_relayed: bool,
    pub probe: Option<Box<Probe>>,
    pub started: Time,
    round_at: Time,
    rounds: u32,
    request: Option<PunchRequest>,
    awaits_addresses: bool,
    /// As the server named them.
    direct: ArrayVec<SocketAddr, MAX_DIRECT_ADDRESSES>,
    /// Where its last punch came from. A NAT that picks random ports shows the port only so.
    punched_from: Option<SocketAddr>,
}

impl Upgrade {
    pub fn starting_at(started: Time) -> Box<Self> {
        Box::new(Self { started, round_at: started, ..Self::default() })
    }

    fn punches(&self, cx: &Context) -> bool {
        self.is_relayed && cx.config.hole_punching
    }

    pub fn round_at(&self, core: &Core, cx: &Context) -> Time {
        let has_hope = self.punches(cx) || core.path.active().via != Via::Udp;
        let is_in_use = core.connections.count() > 0 && core.connections.is_established();
        if has_hope && is_in_use { self.round_at } else { Time::NEVER }
    }

    fn remotes(&self, core: &Core, target: &Target) -> Vec<Remote> {
        let direct = self.punched_from.iter().chain(&self.direct).map(|at| (*at, Via::Udp));
        let leaves_tcp = core.path.active().via != Via::Udp;
        direct.chain(by_udp(target).take(MAX_LISTED).filter(|_| leaves_tcp)).collect()
    }

    pub fn start_round(&mut self, core: &Core, cx: &mut Context, target: &Target) {
        let first = FIRST_INTERVAL.max(2 * core.path.rtt.smoothed());
        let ceiling = max_backoff(cx.now - self.started).max(EARLY_CEILING);
        self.round_at = cx.now
            + first
                .saturating_mul(1 << self.rounds.saturating_sub(QUICK_ROUNDS).min(16))
                .min(ceiling);
        self.rounds += 1;
        let (path, punches) = (core.path.active(), self.punches(cx));
        if self.probe.is_none() {
            self.probe = Probe::new(cx, core.owner(), target.identity, path, Purpose::Upgrade).ok();
        }
        let Some(probe) = &mut self.probe else { return };
        if path.via != Via::Udp {
            // The server's own addresses must wait for its punch.
            probe.start_round(cx.now, by_udp(target).take(MAX_LISTED));
        }
        if let Some(probe) = probe.id_for(cx, path).filter(|_| punches) {
            // The server is told only the addresses that a probe would show it.
            let (mut addresses, port) = (ArrayVec::new(), cx.host.platform.port());
            for local in self.direct.iter().filter_map(|at| cx.host.platform.source_for(*at)) {
                let own = address::encode(SocketAddr::new(local, port));
                if !addresses.contains(&own) {
                    let _ = addresses.try_push(own);
                }
            }
            self.request =
                Some(PunchRequest { probe, is_first: self.direct.is_empty(), addresses });
        }
    }

    pub fn has_frames(&self) -> bool {
        self.request.is_some()
    }

    /// A request that is lost, or has no room, is made again in the next round.
    pub fn write_frames(&mut self, out: &mut Writer) {
        if let Some(PunchRequest { probe, is_first, addresses }) = self.request.take()
            && out.room() >= MAX_SMALL_FRAME + addresses.len() * ADDRESS_LEN
        {
            Frame::Punch { probe, is_first, addresses: &addresses }.write(out);
            Frame::Ping.write(out);
            self.awaits_addresses = true;
        }
    }

    pub fn on_addresses(
        &mut self,
        core: &Core,
        now: Time,
        target: &Target,
        addresses: &[[u8; ADDRESS_LEN]],
    ) {
        self.is_relayed = true;
        if addresses.is_empty() || !std::mem::take(&mut self.awaits_addresses) {
            return;
        }
        let addresses = addresses.iter().copied().map(address::decode).filter(address::is_remote);
        self.direct = addresses.take(MAX_DIRECT_ADDRESSES).collect();
        let remotes = self.remotes(core, target);
        if let Some(probe) = &mut self.probe {
            probe.start_round(now, remotes);
        }
    }

    /// A punch is not authenticated, so it can choose only a port, at an address that the server named.
    pub fn on_punch(&mut self, from: SocketAddr) {
        if self.direct.iter().any(|named| named.ip() == from.ip()) {
            self.punched_from = Some(from);
        }
    }

    pub fn stop_probing(&mut self, cx: &mut Context) {
        self.request = None;
        if let Some(probe) = self.probe.take() {
            probe.end(cx);
        }
    }
}
