//! The server's side of the exchange. It does no work for an address that is not validated.

use super::Turn;
use super::halves::{Incoming, Outgoing};
use crate::context::Context;
use crate::error::{Reject, Result};
use crate::transport::Outcome;
use crate::tunnel::Core;
use crate::wire::codec::Writer;
use crate::wire::frame::KeyShare;
use crate::{PostQuantum, Time};
use minimalt_sodium::xwing::{self, CIPHERTEXT_LEN, PUBLIC_KEY_LEN};
use serde::{Deserialize, Serialize};

/// It holds at most one of the two, and only during an exchange.
#[derive(Default, Serialize, Deserialize)]
pub(in crate::tunnel) struct Responder {
    turn: Turn,
    public_key: Option<Box<Incoming<PUBLIC_KEY_LEN>>>,
    ciphertext: Option<Box<Outgoing<CIPHERTEXT_LEN>>>,
}

impl Responder {
    pub fn on_share(&mut self, core: &Core, cx: &Context, share: KeyShare) -> Result {
        let is_expected = share.exchange == core.next_exchange() && !core.keys.mixes.has_waiting();
        match cx.config.post_quantum {
            PostQuantum::Off => Err(Reject::Violation),
            _ if share.exchange < core.next_exchange() => Ok(()),
            _ if !is_expected => Err(Reject::Violation),
            _ => {
                self.ciphertext = None;
                self.public_key.get_or_insert_with(|| Box::new(Incoming::new())).add(share)
            }
        }
    }

    pub fn answer_at(&self, core: &Core) -> Time {
        let is_whole = self.public_key.as_ref().is_some_and(|key| key.whole().is_some());
        if is_whole && core.path.validated().is_some() { self.turn.at } else { Time::NEVER }
    }

    pub fn answer_if_due(&mut self, core: &mut Core, cx: &mut Context) {
        if cx.now < self.answer_at(core) || !self.turn.take(core, cx) {
            return;
        }
        let (collected, keys) = (self.public_key.take(), cx.host.platform.host_keys());
        let public_key = collected.as_ref().and_then(|key| key.whole());
        let Some((public_key, keys)) = public_key.zip(keys) else { return };
        let Some((ciphertext, shared)) =
            xwing::encapsulate(public_key, |seed| cx.host.platform.fill_random(seed))
        else {
            return core.close_for_violation(cx);
        };
        self.ciphertext = Some(Box::new(Outgoing::new(core.next_exchange(), ciphertext)));
        core.add_mix(cx, keys.identity(), (public_key, &ciphertext), &shared);
    }

    /// An address that is not validated may lack the credit for a half.
    pub fn has_frames(&self, core: &Core) -> bool {
        self.ciphertext.as_ref().is_some_and(|it| it.is_due() && core.path.validated().is_some())
    }

    pub fn write_frames(&mut self, core: &mut Core, out: &mut Writer) {
        let due = self.ciphertext.as_mut().filter(|_| core.path.validated().is_some());
        due.into_iter().for_each(|ciphertext| ciphertext.write(out, &mut core.recovery));
    }

    pub fn on_outcome(&mut self, outcome: Outcome) {
        self.ciphertext.iter_mut().for_each(|ciphertext| ciphertext.on_outcome(outcome));
        self.ciphertext.take_if(|ciphertext| ciphertext.has_arrived());
    }
}
