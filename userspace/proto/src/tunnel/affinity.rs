//! Notices that another worker reads a tunnel's packets, so that the tunnel can move there.

use super::{Client, Core, Origin, Tunnel};
use crate::context::Context;
use crate::handles::TunnelKey;
use crate::{Event, MoveHint, Time};
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// Authentic packets in a row from one other worker, after which the tunnel should move.
const STREAK: i16 = 8;
/// Packets that are not counted after a hint.
const IGNORED_AFTER_HINT: i16 = 24;
/// A move reorders packets, and some NICs change a flow's queue whenever its sender changes CPU.
const STAY_AFTER_MOVING: Duration = Duration::from_secs(1);

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Affinity {
    reader: u8,
    /// Negative while packets are ignored.
    streak: i16,
    stays_until: Time,
}

impl Core {
    pub(super) fn note_reader(&mut self, cx: &mut Context, from: Origin) {
        let Some(reader) = from.reader else { return };
        let affinity = &mut self.affinity;
        if self.path.validated() != Some(from.path) || cx.now < affinity.stays_until {
            return;
        }
        if affinity.streak >= 0 && (reader != affinity.reader || reader == cx.host.worker) {
            (affinity.reader, affinity.streak) = (reader, 0);
        }
        affinity.streak += 1;
        if affinity.streak == STREAK {
            affinity.streak = -IGNORED_AFTER_HINT;
            cx.events.push_back(Event::MoveHint(MoveHint { tunnel: self.key, worker: reader }));
        }
    }
}

impl Tunnel {
    pub fn can_move(&self) -> bool {
        self.core.close_reason.is_none()
            && self.core.connections.is_established()
            && !self.client().is_some_and(Client::is_pinned)
    }

    /// Takes its IDs over from the endpoint that it has left.
    pub fn on_imported(&mut self, cx: &mut Context, key: TunnelKey) {
        let core = &mut self.core;
        core.key = key;
        core.affinity = Affinity { stays_until: cx.now + STAY_AFTER_MOVING, ..Affinity::default() };
        cx.host.import_ids(&core.gate_keys(), core.owner());
        core.update_gate(cx);
    }
}
