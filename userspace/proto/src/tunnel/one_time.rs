//! A tunnel that uses one-time IDs: issuing tokens, spending them, and recovering without any.
//!
//! Its IDs stay in the gate, and show in two cases. A client *sets up* with first packets when the
//! tunnel opens, moves or has lost touch, all of which look alike. And an end whose pool is dry
//! asks for more under the ID, in packets with nothing of any connection.

use super::{Link, Tunnel};
use crate::Time;
use crate::context::Context;
use crate::error::Reject;
use crate::limits::{BASE_PACKET, MAX_TOKENS};
use crate::token_pool::{MIN_POOL, TokenPool};
use crate::wire::codec::{ELEMENT_HEADER, Writer};
use crate::wire::frame::{Frame, MAX_SMALL_FRAME, write_tokens};
use crate::wire::header::Role;
use crate::wire::token::{TOKEN_LEN, Token, TokenContent, TunnelIndex};
use std::net::SocketAddr;

/// What a packet grants when the peer may have none, or when room is precious.
const FEW: u64 = 4;
/// Owing this many is worth a packet of its own.
const BATCH: u64 = 64;
/// Left free for a client's solution and announcements, and a ping.
const KEPT_ROOM: usize = 3 * MAX_SMALL_FRAME;
const SUSPICIOUS_TIMEOUTS: u32 = 5;

pub(super) struct OneTime {
    index: TunnelIndex,
    pool: TokenPool,
    /// Tokens issued to the peer, and the count that it has asked for.
    issued: u64,
    wanted: u64,
    /// A client sends first packets until it hears the server.
    setting_up: bool,
    /// When it last used a token or asked under the ID.
    sent_at: Time,
    /// As when a recovery has shown this generation's ID.
    wants_rekey: bool,
    /// The generation that it last asked to leave, for want of room to remember tokens.
    outgrown: Option<u64>,
}

/// What may go out now, as far as tokens decide it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Supply {
    Enough,
    /// One packet, which asks for tokens and an acknowledgment.
    Ask,
    Wait,
}

impl OneTime {
    fn owed(&self) -> u64 {
        self.wanted.saturating_sub(self.issued)
    }

    fn owe_at_least(&mut self, count: u64) {
        self.wanted = self.wanted.max(self.issued + count);
    }

    fn issue(&mut self, cx: &mut Context, out: &mut Writer, most: u64, kept_room: usize) {
        let fitting = out.room().saturating_sub(kept_room + ELEMENT_HEADER + 8) / TOKEN_LEN;
        let counters = self.issued..self.issued + self.owed().min(most).min(fitting as u64);
        if !counters.is_empty()
            && let Some(keys) = cx.host.platform.token_keys()
        {
            let seal = |count| {
                keys.newest().seal(TokenContent { tunnel: self.index, counter: count as u32 })
            };
            write_tokens(out, self.issued, counters.clone().map(seal));
            self.issued = counters.end;
        }
    }
}

impl Link {
    /// False if the gate has no room. The index is there before any token for it exists.
    pub(super) fn start_one_time_ids(&mut self, cx: &mut Context) -> bool {
        let (owner, peer) = (self.owner(), self.paths.peer());
        let index = cx
            .host
            .platform
            .new_tunnel_index()
            .filter(|index| cx.host.claim(index.gate_key(), owner, peer));
        let Some(index) = index else { return false };
        self.one_time = Some(Box::new(OneTime {
            index,
            pool: TokenPool::new(cx.now, u64::from_ne_bytes(cx.host.random())),
            issued: 0,
            wanted: MIN_POOL as u64,
            setting_up: self.keys.role == Role::Client,
            sent_at: cx.now,
            wants_rekey: false,
            outgrown: None,
        }));
        true
    }

    pub(super) fn stop_one_time_ids(&mut self, cx: &mut Context) {
        if let Some(one_time) = self.one_time.take() {
            cx.host.release(one_time.index.gate_key());
            one_time.pool.free(&mut cx.memory, &mut self.connections.growth);
        }
    }

    /// Starts over as a new tunnel would. The tokens held may be why the peer went unheard.
    pub(super) fn set_up_again(&mut self, cx: &mut Context) {
        if let Some(one_time) = &mut self.one_time {
            one_time.pool.clear(&mut cx.memory, &mut self.connections.growth);
            one_time.wanted = one_time.issued + MIN_POOL as u64;
            (one_time.setting_up, one_time.wants_rekey) = (self.keys.role == Role::Client, false);
        }
    }

    pub(super) fn end_set_up(&mut self) {
        self.one_time.iter_mut().for_each(|one_time| one_time.setting_up = false);
    }

    /// Tells the gate where the peer now is.
    pub(super) fn follow(&self, cx: &mut Context, peer: SocketAddr) {
        self.keys.follow(cx, peer);
        if let Some(one_time) = &self.one_time {
            cx.host.platform.update(one_time.index.gate_key(), peer, false);
        }
    }

    pub(super) fn index(&self) -> Option<TunnelIndex> {
        self.one_time.as_ref().map(|one_time| one_time.index)
    }

    /// The state of a tunnel that is past its set-up.
    fn running(&self) -> Option<&OneTime> {
        self.one_time.as_deref().filter(|one_time| !one_time.setting_up)
    }

    pub(super) fn has_token(&self) -> bool {
        self.running().is_some_and(|one_time| !one_time.pool.is_empty())
    }

    pub(super) fn is_dry(&self) -> bool {
        self.running().is_some_and(|one_time| one_time.pool.is_empty())
    }

    pub(super) fn take_token(&mut self, cx: &mut Context) -> Option<Token> {
        self.follow_key(cx);
        let one_time = self.one_time.as_mut().filter(|one_time| !one_time.setting_up)?;
        let token = one_time.pool.take(&mut cx.memory, &mut self.connections.growth);
        one_time.sent_at = cx.now;
        one_time.wants_rekey |= token.is_none();
        cx.counters.tokens_used += u64::from(token.is_some());
        cx.counters.token_recoveries += u64::from(token.is_none());
        token
    }

    /// When a low pool is worth a packet. An answer to one in flight would refill it, and the ID
    /// shows only after a refill has had time to come.
    fn asks_at(&self, one_time: &OneTime) -> Time {
        match one_time.pool.is_empty() {
            _ if !one_time.pool.is_low() || self.recovery.packets_in_flight() > 0 => Time::NEVER,
            true => one_time.sent_at + self.recovery.rtt.timeout(),
            false => Time::ZERO,
        }
    }

    pub(super) fn supply(&self, now: Time) -> Supply {
        match self.running().filter(|one_time| one_time.pool.is_low()) {
            None => Supply::Enough,
            Some(_) if self.recovery.owes_timeout_packet() => Supply::Ask,
            Some(one_time) if now >= self.asks_at(one_time) => Supply::Ask,
            Some(_) => Supply::Wait,
        }
    }

    pub(super) fn owes_many_tokens(&self) -> bool {
        self.running().is_some_and(|one_time| one_time.owed() >= BATCH)
            && self.paths.validated.is_some()
    }

    /// Asks for the tokens that this end lacks, and grants those that it owes.
    pub(super) fn write_token_frames(&mut self, cx: &mut Context, out: &mut Writer) {
        let Some(one_time) = self.one_time.as_mut().filter(|_| out.room() >= 2 * MAX_SMALL_FRAME)
        else {
            return;
        };
        let (wanted, urgent) = (one_time.pool.wanted(), one_time.pool.is_low());
        if wanted.is_some() || urgent {
            Frame::WantTokens { up_to: wanted.unwrap_or(0), urgent }.write(out);
        }
        // The peer may be unable to answer without them.
        if urgent || one_time.setting_up || self.recovery.owes_timeout_packet() {
            one_time.owe_at_least(FEW);
        }
        // They must not crowd out a first packet's request, or the credit for its answer.
        let spare = match one_time.setting_up {
            true => 0,
            false => self.paths.active().1.saturating_sub(BASE_PACKET) / TOKEN_LEN,
        };
        one_time.issue(cx, out, FEW + spare as u64, KEPT_ROOM);
    }

    /// Grants more in the room that would be padding.
    pub(super) fn fill_with_tokens(&mut self, cx: &mut Context, out: &mut Writer) {
        if let Some(one_time) = &mut self.one_time {
            one_time.issue(cx, out, u64::MAX, 0);
        }
    }

    /// A client's first token frame turns the mode on at a server that offers it.
    fn one_time_for_frame(&mut self, cx: &mut Context) -> Result<&mut OneTime, Reject> {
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
        tokens: &[[u8; TOKEN_LEN]],
    ) -> Result<(), Reject> {
        self.turn_pool(cx);
        self.follow_key(cx);
        // A peer that talks but does not hear may no longer honour what it granted before, as when
        // those grants waited in a queue while this host slept.
        if let Some(one_time) = self.one_time.as_mut().filter(|it| it.pool.is_news(first))
            && self.recovery.unanswered_timeouts() >= SUSPICIOUS_TIMEOUTS
        {
            one_time.pool.clear(&mut cx.memory, &mut self.connections.growth);
        }
        self.one_time_for_frame(cx).map(|one_time| one_time.pool.on_grant(first, tokens))
    }

    pub(super) fn on_tokens_wanted(
        &mut self,
        cx: &mut Context,
        up_to: u64,
        urgent: bool,
    ) -> Result<(), Reject> {
        let one_time = self.one_time_for_frame(cx)?;
        one_time.owe_at_least(up_to.saturating_sub(one_time.issued).min(MAX_TOKENS as u64));
        // The last grants may all be lost, which only another would show.
        one_time.owe_at_least(if urgent { 4 * FEW } else { 0 });
        Ok(())
    }

    fn follow_key(&mut self, cx: &mut Context) {
        if let Some(one_time) = &mut self.one_time {
            one_time.pool.follow_key(
                self.keys.earliest(),
                &mut cx.memory,
                &mut self.connections.growth,
            );
        }
    }

    fn turn_pool(&mut self, cx: &mut Context) {
        if let Some(one_time) = self.one_time.as_mut().filter(|it| cx.now >= it.pool.turn_at()) {
            one_time.pool.turn(cx.now, &mut cx.memory, &mut self.connections.growth);
            // A rekey gives that memory back.
            one_time.wants_rekey |= one_time.pool.remembers_many();
            self.ping_due = true;
        }
    }

    pub(super) fn token_deadline(&self, now: Time) -> Time {
        let Some(one_time) = &self.one_time else { return Time::NEVER };
        // A request that is overdue waits for keys or credit.
        let asks_at = Some(self.asks_at(one_time)).filter(|at| *at > now);
        one_time.pool.turn_at().min(asks_at.unwrap_or(Time::NEVER))
    }
}

impl Tunnel {
    pub(super) fn advance_tokens(&mut self, cx: &mut Context) {
        self.link.turn_pool(cx);
        self.link.follow_key(cx);
        let generation = self.link.keys.earliest();
        let Some(one_time) = &mut self.link.one_time else { return };
        let is_outgrown = one_time.pool.needs_new_key()
            && one_time.outgrown.replace(generation) != Some(generation);
        // A later recovery must not show the same ID.
        if is_outgrown || (!one_time.pool.is_low() && std::mem::take(&mut one_time.wants_rekey)) {
            self.request_rekey();
        }
    }
}
