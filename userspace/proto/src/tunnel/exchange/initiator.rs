//! The client's side of the exchange.

use super::Turn;
use super::halves::{Incoming, Outgoing};
use crate::context::Context;
use crate::error::{Reject, Result};
use crate::limits::BASE_PACKET;
use crate::transport::Outcome;
use crate::tunnel::Core;
use crate::wire::codec::Writer;
use crate::wire::frame::KeyShare;
use crate::{Identity, Time};
use minimalt_sodium::Secret;
use minimalt_sodium::xwing::{self, CIPHERTEXT_LEN, PUBLIC_KEY_LEN};
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// A tunnel that ends sooner, and has carried less, is spared the exchange. A later one waits as long
/// after its rekey, by when the new path is validated.
const START_AFTER: Duration = Duration::from_millis(250);
const START_AFTER_BYTES: u64 = 8 * BASE_PACKET as u64;

#[derive(Serialize, Deserialize)]
struct Running {
    #[serde(with = "crate::snapshot::secret")]
    secret: Secret,
    public_key: Outgoing<PUBLIC_KEY_LEN>,
    ciphertext: Incoming<CIPHERTEXT_LEN>,
}

#[derive(Serialize, Deserialize)]
pub(in crate::tunnel) struct Initiator {
    wanted_at: Time,
    turn: Turn,
    running: Option<Box<Running>>,
}

impl Initiator {
    pub fn new(now: Time) -> Self {
        Self { wanted_at: now + START_AFTER, turn: Turn::default(), running: None }
    }

    /// For every rekey but the one that ends an exchange.
    pub fn on_rekey(&mut self, now: Time) {
        self.wanted_at = self.wanted_at.min(now + START_AFTER);
    }

    /// A tunnel with no connections has nothing to protect, unless it is shared and has no mix yet.
    pub fn start_at(&self, core: &Core, is_shared: bool) -> Time {
        let (mixes, connections) = (&core.keys.mixes, &core.connections);
        let is_first = mixes.count() == 0;
        let has_use = connections.count() > 0 || (is_first && is_shared);
        if self.running.is_some()
            || mixes.has_waiting()
            || !connections.is_established()
            || !has_use
        {
            return Time::NEVER;
        }
        let is_busy = core.bytes_sent + core.bytes_received >= START_AFTER_BYTES;
        let is_urgent = connections.is_held() || (is_first && is_busy);
        self.turn.at.max(if is_urgent { Time::ZERO } else { self.wanted_at })
    }

    /// Call it from [`Self::start_at`] on. False if it must wait for its turn.
    pub fn start(&mut self, core: &Core, cx: &mut Context) -> bool {
        // A connection that waits for it was asked for on this host, and costs what any handshake does.
        if !core.connections.is_held() && !self.turn.take(core, cx) {
            return false;
        }
        let secret = Secret::filled_by(|bytes| cx.host.platform.fill_random(bytes));
        let public_key = Outgoing::new(core.next_exchange(), xwing::public_key(&secret));
        self.running = Some(Box::new(Running { secret, public_key, ciphertext: Incoming::new() }));
        self.wanted_at = Time::NEVER;
        true
    }

    pub fn on_share(&mut self, core: &Core, share: KeyShare) -> Result {
        match &mut self.running {
            _ if share.exchange < core.next_exchange() => Ok(()),
            Some(running) if share.exchange == core.next_exchange() => {
                running.ciphertext.add(share)
            }
            _ => Err(Reject::Violation),
        }
    }

    /// Makes the mix, if the whole ciphertext has come.
    pub fn finish(&mut self, core: &mut Core, cx: &mut Context, server: Identity) {
        let Some(Running { secret, public_key, ciphertext }) = self.running.as_deref() else {
            return;
        };
        let Some(ciphertext) = ciphertext.whole() else { return };
        match xwing::decapsulate(secret, ciphertext) {
            Some(shared) => core.add_mix(cx, server, (&public_key.bytes, ciphertext), &shared),
            None => core.close_for_violation(cx),
        }
        self.running = None;
    }

    pub fn has_frames(&self) -> bool {
        self.running.as_ref().is_some_and(|running| running.public_key.is_due())
    }

    pub fn write_frames(&mut self, core: &mut Core, out: &mut Writer) {
        self.running.iter_mut().for_each(|it| it.public_key.write(out, &mut core.recovery));
    }

    pub fn on_outcome(&mut self, outcome: Outcome) {
        self.running.iter_mut().for_each(|running| running.public_key.on_outcome(outcome));
    }
}
