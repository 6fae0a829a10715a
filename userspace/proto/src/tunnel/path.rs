//! Where a tunnel's packets go. An address that has not proved that it receives gets no more bytes
//! than it sent.

use crate::context::Context;
use crate::wire::puzzle::{Puzzle, Solution};
use crate::{Path, Time};
use std::net::SocketAddr;
use std::time::Duration;

pub(super) struct Candidate {
    pub path: Path,
    pub credit: usize,
    /// A puzzle of difficulty 0, sent to this address alone.
    pub challenge: Puzzle,
    /// When to challenge it again, while the validated address carries the traffic.
    pub challenge_after: Time,
    pub challenge_due: bool,
}

/// At least one of the two is always set.
pub(super) struct Paths {
    pub validated: Option<Path>,
    pub candidate: Option<Box<Candidate>>,
}

impl Paths {
    pub fn trusted(path: Path) -> Self {
        Self { validated: Some(path), candidate: None }
    }

    pub fn unproved(cx: &mut Context, path: Path) -> Self {
        Self { validated: None, candidate: Some(candidate(cx, path)) }
    }

    /// The path in use, and how many bytes it may still be sent.
    pub fn active(&self) -> (Path, usize) {
        let unproved = self.candidate.as_ref().map(|candidate| (candidate.path, candidate.credit));
        self.validated.map(|path| (path, usize::MAX)).or(unproved).expect("one path is always set")
    }

    pub fn peer(&self) -> SocketAddr {
        self.active().0.remote
    }

    /// Credits an authentic packet that is no duplicate. Only the newest can name a new candidate.
    pub fn on_packet(&mut self, cx: &mut Context, from: Path, len: usize, newest: bool) {
        if self.validated == Some(from) {
            return;
        }
        if newest && self.candidate.as_ref().is_none_or(|candidate| candidate.path != from) {
            self.candidate = Some(candidate(cx, from));
        }
        if let Some(candidate) = self.candidate.as_mut().filter(|candidate| candidate.path == from)
        {
            candidate.credit += len;
            candidate.challenge_due |= cx.now >= candidate.challenge_after;
        }
    }

    pub fn on_sent(&mut self, path: Path, len: usize) {
        if self.validated != Some(path)
            && let Some(candidate) = &mut self.candidate
        {
            candidate.credit -= len;
        }
    }

    pub fn on_challenged(&mut self, now: Time, retry_after: Duration) {
        if let Some(candidate) = &mut self.candidate {
            (candidate.challenge_due, candidate.challenge_after) = (false, now + retry_after);
        }
    }

    /// True if this solution proves the candidate, which then takes over.
    pub fn validate(&mut self, from: Path, secret: &[u8; 16]) -> bool {
        let proved = |candidate: &mut Box<Candidate>| {
            candidate.path == from && minimalt_sodium::equal(&candidate.challenge.masked, secret)
        };
        self.candidate.take_if(proved).map(|_| self.validated = Some(from)).is_some()
    }
}

fn candidate(cx: &mut Context, path: Path) -> Box<Candidate> {
    let challenge = Solution { bits: 0, time: 0, secret: cx.host.random() }.puzzle();
    Box::new(Candidate { path, credit: 0, challenge, challenge_after: cx.now, challenge_due: true })
}
