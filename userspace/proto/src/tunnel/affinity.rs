//! Notices that another worker reads a tunnel's packets, and makes the tunnel at home there.

use super::{Link, Side, Tunnel};
use crate::context::Context;
use crate::handles::TunnelKey;
use crate::wire::header::GateKey;
use crate::{Event, MoveHint, Path, Time};
use std::time::Duration;

/// Authentic packets in a row from one other worker, after which the tunnel should go there.
const STREAK: i16 = 8;
/// Packets that do not count after it has asked to move.
const REST_AFTER_ASKING: i16 = 24;
/// A move reorders packets, and some NICs change a flow's queue whenever its sender changes CPU.
const STAY_AFTER_MOVING: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Affinity {
    reader: u8,
    /// Below zero while it rests.
    streak: i16,
    stays_until: Time,
}

impl Link {
    pub(super) fn note_reader(&mut self, cx: &mut Context, from: Path) {
        let Some(reader) = cx.reader.filter(|_| self.paths.validated == Some(from)) else { return };
        let affinity = &mut self.affinity;
        if cx.now < affinity.stays_until {
            return;
        }
        if affinity.streak >= 0 && (reader != affinity.reader || reader == cx.host.worker) {
            (affinity.reader, affinity.streak) = (reader, 0);
        }
        affinity.streak += 1;
        if affinity.streak == STREAK {
            affinity.streak = -REST_AFTER_ASKING;
            cx.events.push_back(Event::MoveHint(MoveHint { tunnel: self.key, worker: reader }));
        }
    }

    /// Every ID that it has claimed, unless it is probing.
    pub fn gate_keys(&self) -> Vec<GateKey> {
        let ids = self.keys.ids().map(|(id, _)| id.at(self.keys.role));
        ids.chain(self.index().map(|index| index.gate_key())).collect()
    }
}

impl Tunnel {
    pub fn can_move(&self) -> bool {
        self.link.close_reason.is_none()
            && !self.link.connections.unproved
            && !matches!(&self.side, Side::Client(client) if client.awaits_answer())
    }

    /// Takes its IDs over from the endpoint that it has left.
    pub fn move_in(&mut self, cx: &mut Context, key: TunnelKey) {
        let link = &mut self.link;
        link.key = key;
        link.affinity = Affinity { stays_until: cx.now + STAY_AFTER_MOVING, ..Affinity::default() };
        cx.host.import_ids(&link.gate_keys(), link.owner());
        link.follow(cx, link.paths.peer());
    }
}
