//! Takes grown windows and buffers back from connections that have stopped using them.

use super::Connections;
use crate::context::Context;
use crate::limits::MAX_TUNNEL_GROWTH;
use crate::{ConnectionKey, Time};
use std::time::Duration;

/// Long enough that a connection in a pool keeps its window between requests.
const IDLE_AFTER: Duration = Duration::from_secs(30);
/// While others may need the memory.
const IDLE_AFTER_WHEN_SHORT: Duration = Duration::from_secs(1);

impl Connections {
    pub(super) fn on_used(&mut self, cx: &mut Context, key: ConnectionKey) {
        let connection = &mut cx.connections[key];
        connection.used_at = cx.now;
        if connection.send.growth() + connection.recv.growth() > 0 {
            self.sweep_at = self.sweep_at.min(cx.now + IDLE_AFTER_WHEN_SHORT);
        }
    }

    /// Returns when to look at the connection again.
    pub(super) fn shrink_if_idle(&mut self, cx: &mut Context, key: ConnectionKey) -> Time {
        let is_short = self.growth > MAX_TUNNEL_GROWTH / 2 || cx.memory.is_growth_half_used();
        let (now, idle_after) = (cx.now, if is_short { IDLE_AFTER_WHEN_SHORT } else { IDLE_AFTER });
        cx.with_account(key, &mut self.growth, |connection, account| {
            if now >= connection.used_at + idle_after {
                connection.send.shrink(account);
                if connection.recv.shrink(account) {
                    self.windows_due.extend(connection.id);
                }
            }
            let may_shrink = connection.send.growth() > 0 || connection.recv.may_shrink();
            if may_shrink { now + IDLE_AFTER_WHEN_SHORT } else { Time::NEVER }
        })
    }
}
