//! One-time IDs: issuing tokens, using them, and recovering when there are none.
//!
//! The tunnel's IDs stay in the gate, and appear on the wire in two cases. A client *sets up* with
//! first packets when the tunnel opens, moves or has lost its server; the three look alike. And an
//! end with no tokens *recovers*: it asks for more under the ID, in packets that carry no data.

mod addresses;

use super::Core;
use crate::context::Context;
use crate::error::{Reject, Result};
use crate::limits::{BASE_PACKET, MAX_TOKENS};
use crate::memory::Account;
use crate::token_pool::{MIN_POOL, TokenPool};
use crate::wire::codec::{ELEMENT_HEADER, Writer};
use crate::wire::frame::{Frame, MAX_SMALL_FRAME, write_tokens};
use crate::wire::header::{GateKey, Role};
use crate::wire::prefix::{GRANT_LEN, PREFIX_LEN, Prefix, Suffix};
use crate::wire::token::{TOKEN_LEN, Token, TokenContent, TunnelIndex};
use crate::{Path, Time};
use serde::{Deserialize, Serialize};

/// What a packet grants when the peer may have none, or when it has little room.
const SMALL_GRANT: u64 = 4;
/// Owing this many is worth a packet of its own.
const LARGE_GRANT: u64 = 64;
/// Left free for a client's solution and announcements, and a ping.
const RESERVED_ROOM: usize = 3 * MAX_SMALL_FRAME;
const TIMEOUTS_BEFORE_DISCARD: u32 = 5;

#[derive(Serialize, Deserialize)]
pub(super) struct OneTimeIds {
    index: TunnelIndex,
    pool: TokenPool,
    /// Tokens issued to the peer, and the count that it has asked for.
    issued: u64,
    wanted: u64,
    /// A client sends first packets until it hears the server.
    setting_up: bool,
    /// When it last used a token or asked under the ID.
    sent_at: Time,
    /// Rekey once the pool is no longer low.
    wants_rekey: bool,
    /// The last generation in which the pool ran out of room to remember used tokens.
    exhausted_generation: Option<u64>,
    /// The prefix of the addresses that come with the peer's tokens.
    #[serde(default)]
    peer_prefix: Option<Prefix>,
    /// This end's tokens have gone out with addresses.
    #[serde(default)]
    grants_addresses: bool,
}

/// What the token pool allows to be sent now.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum TokenSupply {
    Enough,
    /// One packet, which asks for tokens and an acknowledgment.
    Request,
    Wait,
}

impl OneTimeIds {
    fn owed(&self) -> u64 {
        self.wanted.saturating_sub(self.issued)
    }

    fn owe_at_least(&mut self, count: u64) {
        self.wanted = self.wanted.max(self.issued + count);
    }

    /// Grants up to `most`, and leaves `reserved_room` free.
    fn issue(
        &mut self,
        cx: &mut Context,
        path: Path,
        out: &mut Writer,
        most: u64,
        reserved_room: usize,
    ) {
        let Some(keys) = cx.host.platform.token_keys().filter(|_| self.owed() > 0) else { return };
        self.grants_addresses = cx.host.platform.is_routed(path);
        let (header, each) =
            if self.grants_addresses { (PREFIX_LEN, GRANT_LEN) } else { (0, TOKEN_LEN) };
        let fitting = out.room().saturating_sub(reserved_room + ELEMENT_HEADER + 8 + header) / each;
        let count = (self.owed().min(most) as usize).min(fitting);
        let (first, tunnel) = (self.issued, self.index);
        let tokens =
            (first..).map(|n| keys.newest().seal(TokenContent { tunnel, counter: n as u32 }));
        self.issued += match count {
            0 => 0,
            _ if self.grants_addresses => addresses::grant(cx, out, first, tokens, count),
            _ => {
                write_tokens(out, first, tokens.take(count));
                count
            }
        } as u64;
    }
}

impl Core {
    /// False if the gate has no room. The index is claimed before any token for it exists.
    pub(super) fn start_one_time_ids(&mut self, cx: &mut Context) -> bool {
        let Some(index) = cx.host.platform.new_tunnel_index() else { return false };
        if cx.host.claim(index.gate_key(), self.owner(), self.path.peer()) {
            self.one_time = Some(Box::new(OneTimeIds {
                index,
                pool: TokenPool::new(cx.now, u64::from_ne_bytes(cx.host.random())),
                issued: 0,
                wanted: MIN_POOL as u64,
                setting_up: self.keys.role == Role::Client,
                sent_at: cx.now,
                wants_rekey: false,
                exhausted_generation: None,
                peer_prefix: None,
                grants_addresses: false,
            }));
        }
        self.one_time.is_some()
    }

    pub(super) fn stop_one_time_ids(&mut self, cx: &mut Context) {
        if let Some(ids) = self.one_time.take() {
            cx.host.release(ids.index.gate_key());
            ids.pool.free(&mut cx.account(&mut self.connections.growth));
        }
    }

    fn charged<'a>(&'a mut self, cx: &'a mut Context) -> Option<(&'a mut OneTimeIds, Account<'a>)> {
        Some((self.one_time.as_mut()?, cx.account(&mut self.connections.growth)))
    }

    /// Starts over as a new tunnel would, since stale tokens may be why packets went unanswered.
    pub(super) fn set_up_again(&mut self, cx: &mut Context) {
        let is_client = self.keys.role == Role::Client;
        if let Some((ids, mut account)) = self.charged(cx) {
            ids.pool.clear(&mut account);
            ids.wanted = ids.issued + MIN_POOL as u64;
            (ids.setting_up, ids.wants_rekey) = (is_client, false);
        }
    }

    pub(super) fn end_set_up(&mut self) {
        self.one_time.iter_mut().for_each(|ids| ids.setting_up = false);
    }

    pub(super) fn token_gate_key(&self) -> Option<GateKey> {
        self.one_time.as_ref().map(|ids| ids.index.gate_key())
    }

    /// The state of a tunnel that is past its set-up.
    fn running(&self) -> Option<&OneTimeIds> {
        self.one_time.as_deref().filter(|ids| !ids.setting_up)
    }

    pub(super) fn has_token(&self) -> bool {
        self.running().is_some_and(|ids| !ids.pool.is_empty())
    }

    pub(super) fn is_out_of_tokens(&self) -> bool {
        self.running().is_some_and(|ids| ids.pool.is_empty())
    }

    pub(super) fn owes_many_tokens(&self, cx: &Context) -> bool {
        self.running().is_some_and(|ids| {
            ids.owed() >= LARGE_GRANT
                && self.path.validated().is_some()
                && (!ids.grants_addresses || cx.host.platform.has_spare_addresses())
        })
    }

    pub(super) fn take_token(&mut self, cx: &mut Context) -> Option<(Token, Option<Suffix>)> {
        let (now, generation) = (cx.now, self.keys.earliest());
        let (ids, mut account) = self.charged(cx)?;
        ids.pool.set_generation(generation, &mut account);
        if ids.setting_up {
            return None;
        }
        let token = ids.pool.take(&mut account);
        ids.sent_at = now;
        // A later recovery must not show the same ID as this one.
        ids.wants_rekey |= token.is_none();
        cx.counters.tokens_used += u64::from(token.is_some());
        cx.counters.token_recoveries += u64::from(token.is_none());
        token
    }

    /// When to send a packet just to refill a low pool. The answer to any packet in flight would
    /// refill it too. An empty pool waits a timeout first, since its request shows the ID.
    pub(super) fn token_request_at(&self) -> Time {
        match self.one_time.as_ref().filter(|ids| ids.pool.is_low()) {
            None => Time::NEVER,
            Some(_) if self.recovery.packets_in_flight() > 0 => Time::NEVER,
            Some(ids) if ids.pool.is_empty() => ids.sent_at + self.path.rtt.timeout(),
            Some(_) => Time::ZERO,
        }
    }

    pub(super) fn token_supply(&self, now: Time) -> TokenSupply {
        if self.running().is_none_or(|ids| !ids.pool.is_low()) {
            TokenSupply::Enough
        } else if self.recovery.owes_timeout_packet() || now >= self.token_request_at() {
            TokenSupply::Request
        } else {
            TokenSupply::Wait
        }
    }

    /// Asks for the tokens that this end lacks, and grants those that it owes.
    pub(super) fn write_token_frames(&mut self, cx: &mut Context, out: &mut Writer) {
        let has_room = out.room() >= 2 * MAX_SMALL_FRAME;
        let Some(ids) = self.one_time.as_mut().filter(|_| has_room) else { return };
        let (wanted, urgent) = (ids.pool.wanted(), ids.pool.is_low());
        if wanted.is_some() || urgent {
            Frame::WantTokens { up_to: wanted.unwrap_or(0), urgent }.write(out);
        }
        // The peer may have no token to answer with.
        if urgent || ids.setting_up || self.recovery.owes_timeout_packet() {
            ids.owe_at_least(SMALL_GRANT);
        }
        // Leave room in a first packet for its request, and credit for the answer.
        let extra = if ids.setting_up { 0 } else { self.path.credit().saturating_sub(BASE_PACKET) };
        let most = SMALL_GRANT + (extra / TOKEN_LEN) as u64;
        ids.issue(cx, self.path.active(), out, most, RESERVED_ROOM);
    }

    /// Grants more in the room that would be padding.
    pub(super) fn fill_with_tokens(&mut self, cx: &mut Context, out: &mut Writer) {
        let path = self.path.active();
        self.one_time.iter_mut().for_each(|ids| ids.issue(cx, path, out, u64::MAX, 0));
    }

    /// A client's first token frame turns the mode on at a server that offers it.
    fn on_token_frame(&mut self, cx: &mut Context) -> Result<&mut OneTimeIds> {
        if self.one_time.is_none() {
            if self.keys.role == Role::Client || !cx.config.uses_one_time_ids() {
                return Err(Reject::Violation);
            }
            self.start_one_time_ids(cx);
        }
        self.one_time.as_deref_mut().ok_or(Reject::NotNow)
    }

    pub(super) fn on_tokens(
        &mut self,
        cx: &mut Context,
        first: u64,
        prefix: Option<Prefix>,
        tokens: impl ExactSizeIterator<Item = (Token, Option<Suffix>)>,
    ) -> Result {
        self.update_pool(cx);
        // If the peer sends but never acknowledges, its earlier tokens may have expired. That
        // happens when its grants wait in a queue while this host is suspended.
        if self.recovery.unanswered_timeouts() >= TIMEOUTS_BEFORE_DISCARD
            && let Some((ids, mut account)) = self.charged(cx)
            && ids.pool.is_new_grant(first)
        {
            ids.pool.clear(&mut account);
        }
        let ids = self.on_token_frame(cx)?;
        if ids.pool.is_new_grant(first) && ids.peer_prefix != prefix {
            self.set_peer_prefix(cx, prefix);
        }
        self.on_token_frame(cx).map(|ids| ids.pool.on_grant(first, tokens))
    }

    pub(super) fn on_tokens_wanted(
        &mut self,
        cx: &mut Context,
        up_to: u64,
        urgent: bool,
    ) -> Result {
        let ids = self.on_token_frame(cx)?;
        ids.owe_at_least(up_to.saturating_sub(ids.issued).min(MAX_TOKENS as u64));
        // The last grants may all be lost, and the peer learns that only from another.
        ids.owe_at_least(if urgent { 4 * SMALL_GRANT } else { 0 });
        Ok(())
    }

    /// Brings the pool up to date with the time and the current key.
    fn update_pool(&mut self, cx: &mut Context) {
        let (now, generation) = (cx.now, self.keys.earliest());
        let Some((ids, mut account)) = self.charged(cx) else { return };
        let is_expired = now >= ids.pool.expire_at();
        if is_expired {
            ids.pool.expire(now, &mut account);
            // A rekey frees that memory.
            ids.wants_rekey |= ids.pool.has_large_history();
        }
        ids.pool.set_generation(generation, &mut account);
        self.ping_due |= ids.pool.poll_replacement(now) || is_expired;
    }

    pub(super) fn tokens_expire_at(&self) -> Time {
        self.one_time.as_ref().map_or(Time::NEVER, |ids| ids.pool.deadline())
    }

    /// True if the tunnel should rekey.
    pub(super) fn run_token_timers(&mut self, cx: &mut Context) -> bool {
        self.update_pool(cx);
        let (Some(ids), generation) = (&mut self.one_time, self.keys.earliest()) else {
            return false;
        };
        let is_exhausted = ids.pool.needs_new_key()
            && ids.exhausted_generation.replace(generation) != Some(generation);
        is_exhausted || (!ids.pool.is_low() && std::mem::take(&mut ids.wants_rekey))
    }
}
