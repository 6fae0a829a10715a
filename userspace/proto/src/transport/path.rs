//! Where a tunnel's packets go, and what is known of that path. Until an address is validated, it
//! is sent no more bytes than have come from it.

use super::congestion::Congestion;
use super::ecn::EcnValidator;
use super::mtu::Mtu;
use super::pacer::Pacer;
use super::rtt::Rtt;
use crate::host::Host;
use crate::wire::puzzle::{Puzzle, Solution};
use crate::{Algorithm, Ecn, Path, Time};
use serde::{Deserialize, Serialize};
use std::net::SocketAddr;
use std::time::Duration;

/// An address that packets have come from, and that is not yet validated.
#[derive(Serialize, Deserialize)]
struct Candidate {
    path: Path,
    credit: usize,
    /// A puzzle of difficulty 0, sent to this address alone.
    challenge: Puzzle,
    /// When the challenge may be repeated, if the validated address carries the traffic.
    challenge_after: Time,
    challenge_due: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct TunnelPath {
    /// At least one of these two is always set.
    validated: Option<Path>,
    candidate: Option<Box<Candidate>>,
    pub rtt: Rtt,
    pub mtu: Mtu,
    pub(super) congestion: Congestion,
    pub(super) pacer: Pacer,
    pub(super) ecn: EcnValidator,
}

impl TunnelPath {
    /// The path counts as validated, until [`Self::set_unvalidated`].
    pub fn new(path: Path, rtt_guess: Duration, algorithm: Algorithm) -> Self {
        Self {
            validated: Some(path),
            candidate: None,
            rtt: Rtt::new(rtt_guess),
            mtu: Mtu::new(path.remote.is_ipv6()),
            congestion: Congestion::new(algorithm),
            pacer: Pacer::default(),
            ecn: EcnValidator::default(),
        }
    }

    /// For a client, which sends only to addresses that it was given.
    pub fn set_validated(&mut self, path: Path) {
        (self.validated, self.candidate) = (Some(path), None);
    }

    pub fn set_unvalidated(&mut self, host: &mut Host, now: Time, path: Path) {
        (self.validated, self.candidate) = (None, Some(Candidate::new(host, now, path)));
    }

    /// Forgets what was measured of the last path (RFC 9000 §9.4). Its RTT is the best guess.
    pub fn reset_estimates(&mut self) {
        (self.congestion.controller, self.rtt) = (None, Rtt::new(self.rtt.smoothed()));
        self.ecn = EcnValidator::default();
        self.mtu.reset(self.peer().is_ipv6());
    }

    pub fn validated(&self) -> Option<Path> {
        self.validated
    }

    /// The path in use.
    pub fn active(&self) -> Path {
        let candidate = || self.candidate.as_ref().map(|candidate| candidate.path);
        self.validated.or_else(candidate).expect("one path is always set")
    }

    pub fn peer(&self) -> SocketAddr {
        self.active().remote
    }

    fn active_candidate(&self) -> Option<&Candidate> {
        self.candidate.as_deref().filter(|_| self.validated.is_none())
    }

    /// The bytes that may still be sent on the active path.
    pub fn credit(&self) -> usize {
        self.active_candidate().map_or(usize::MAX, |candidate| candidate.credit)
    }

    /// Every packet on the active path carries this until it is validated.
    pub fn challenge(&self) -> Option<Puzzle> {
        self.active_candidate().map(|candidate| candidate.challenge)
    }

    pub fn congestion_window(&self) -> u64 {
        self.congestion.window().max(2 * self.mtu.current() as u64)
    }

    pub fn uses_ecn(&self) -> bool {
        self.ecn.is_working()
    }

    /// The mark for the next packet that is under congestion control.
    pub fn poll_ecn(&mut self) -> Ecn {
        if self.ecn.poll_mark() { Ecn::Ect0 } else { Ecn::NotEct }
    }

    /// Credits an authentic packet that is no duplicate. Only the newest can name a new candidate.
    pub fn on_received(
        &mut self,
        host: &mut Host,
        now: Time,
        from: Path,
        len: usize,
        newest: bool,
    ) {
        if self.validated == Some(from) {
            return;
        }
        if newest && self.candidate.as_ref().is_none_or(|known| known.path != from) {
            self.candidate = Some(Candidate::new(host, now, from));
        }
        if let Some(candidate) = self.candidate.as_mut().filter(|known| known.path == from) {
            candidate.credit += len;
            candidate.challenge_due |= now >= candidate.challenge_after;
        }
    }

    pub fn on_sent(&mut self, path: Path, len: usize) {
        if let Some(candidate) = self.candidate.as_mut().filter(|_| self.validated != Some(path)) {
            candidate.credit -= len;
        }
    }

    /// The challenge to send now, in a packet of `len` bytes, to a candidate that is not active.
    pub fn poll_challenge(&mut self, now: Time, len: usize) -> Option<(Path, Puzzle)> {
        let candidate = self.candidate.as_mut().filter(|_| self.validated.is_some())?;
        if !candidate.challenge_due || candidate.credit < len {
            return None;
        }
        (candidate.challenge_due, candidate.challenge_after) = (false, now + self.rtt.smoothed());
        Some((candidate.path, candidate.challenge))
    }

    /// True if this solves the candidate's challenge. The candidate then becomes the active path.
    pub fn validate(&mut self, from: Path, secret: &[u8; 16]) -> bool {
        let solved = self.candidate.as_ref().is_some_and(|candidate| {
            candidate.path == from && minimalt_sodium::equal(&candidate.challenge.masked, secret)
        });
        if solved {
            self.set_validated(from);
        }
        solved
    }
}

impl Candidate {
    fn new(host: &mut Host, now: Time, path: Path) -> Box<Self> {
        let challenge = Solution { bits: 0, time: 0, secret: host.random() }.puzzle();
        Box::new(Self { path, credit: 0, challenge, challenge_after: now, challenge_due: true })
    }
}
