//! The post-quantum exchange. The client sends an X-Wing public key, the server answers with a
//! ciphertext, and the client then rekeys with the new mix.

mod halves;
mod initiator;
mod responder;

pub(super) use initiator::Initiator;
pub(super) use responder::Responder;

use super::Core;
use crate::context::Context;
use crate::limits::MIN_EXCHANGE_GAP;
use crate::wire::schedule::Transcript;
use crate::{Identity, Time};
use minimalt_sodium::Secret;
use minimalt_sodium::xwing::{CIPHERTEXT_LEN, PUBLIC_KEY_LEN};
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// A tunnel that got no turn asks again after this, and up to twice as much more.
const ASK_AGAIN: Duration = Duration::from_secs(1);

/// A tunnel's place in its worker's budget.
#[derive(Default, Serialize, Deserialize)]
struct Turn {
    at: Time,
    is_reserved: bool,
}

impl Turn {
    /// Call it from `at` on. If it is false, `at` has moved.
    fn take(&mut self, core: &Core, cx: &mut Context) -> bool {
        let (peer, is_first) =
            ((core.keys.role, core.path.peer().ip()), core.keys.mixes.count() == 0);
        // Turns that were saved up could otherwise all be taken at once.
        if !self.is_reserved || cx.now > self.at + ASK_AGAIN {
            let turn = cx.exchanges.reserve(cx.now, peer, is_first);
            let retry = || cx.now + ASK_AGAIN * (128 + u32::from(cx.host.random::<1>()[0])) / 128;
            *self = Self { at: turn.unwrap_or_else(retry), is_reserved: turn.is_some() };
        }
        if cx.now < self.at {
            cx.counters.post_quantum_deferred += 1;
            return false;
        }
        *self = Self { at: cx.now + MIN_EXCHANGE_GAP, is_reserved: false };
        true
    }
}

impl Core {
    fn next_exchange(&self) -> u64 {
        self.keys.mixes.count() + 1
    }

    fn add_mix(
        &mut self,
        cx: &mut Context,
        server: Identity,
        (public_key, ciphertext): (&[u8; PUBLIC_KEY_LEN], &[u8; CIPHERTEXT_LEN]),
        shared: &Secret,
    ) {
        let (session, number) = (self.connections.session, self.next_exchange());
        self.keys
            .mixes
            .add(shared, &Transcript { server, session, number, public_key, ciphertext });
        cx.counters.post_quantum_exchanges += 1;
    }
}
