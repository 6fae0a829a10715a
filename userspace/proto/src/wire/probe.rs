//! The plaintext of a probe and of its answer.

use super::Malformed;
use super::codec::{Reader, Writer, skip_unknown};
use super::frame::Announcement;
use super::header::{ANSWER_HEADER, TunnelId};
use super::record::FreshRecord;
use super::schedule::Handle;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// A punch looks like an answer of the least length, which no real one has.
pub const PUNCH_PACKET: usize = ANSWER_HEADER + 1;

const QUESTION: u8 = 32;
const ANNOUNCEMENT: u8 = 33;
const RECORD: u8 = 34;
const UNOPENED: u8 = 35;
const ALIVE: u8 = 36;
const GONE: u8 = 37;

/// "What became of this tunnel?" A probe without one asks only for the record.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Question {
    pub handle: Handle,
    pub first_id: TunnelId,
    /// The server's key that the first packet was boxed to.
    pub ephemeral: [u8; 32],
    /// The client will never again send under an earlier generation.
    pub generation: u64,
    /// If the tunnel has not opened, it never must.
    pub abandon: bool,
    pub announcement: Option<Announcement>,
}

impl Question {
    pub fn write(&self, out: &mut Writer) {
        out.element(QUESTION, |body| {
            body.bytes(&self.handle.0).bytes(&self.first_id.bits().to_be_bytes());
            body.bytes(&self.ephemeral).varint(self.generation).bytes(&[self.abandon.into()])
        });
        if let Some(announcement) = self.announcement {
            out.element(ANNOUNCEMENT, |body| announcement.write(body));
        }
    }

    pub fn parse(plaintext: &[u8]) -> Result<Option<Self>, Malformed> {
        let (mut elements, mut question) = (Reader(plaintext), None);
        while let Some((kind, mut body)) = elements.element()? {
            match (kind, &mut question) {
                (QUESTION, _) => {
                    question = Some(Self {
                        handle: Handle(body.array()?),
                        first_id: TunnelId::from_bits(u64::from_be_bytes(body.array()?)),
                        ephemeral: body.array()?,
                        generation: body.varint()?,
                        abandon: body.byte()? != 0,
                        announcement: None,
                    });
                }
                (ANNOUNCEMENT, Some(question)) => {
                    question.announcement = Some(Announcement::read(&mut body)?);
                }
                (unknown, _) => skip_unknown(unknown)?,
            }
        }
        Ok(question)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    /// Not open, but a first packet could still open it.
    Unopened,
    /// `floor` is the earliest generation that the server can still open. `accepted` is the
    /// generation of the probe's announcement if the server now holds it, else 0.
    Alive { floor: u64, accepted: u64 },
    /// Not open and never will be, and nothing from it was delivered in the last `quiet`.
    /// A `full` server would refuse a new tunnel too.
    Gone { quiet: Duration, full: bool },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Answer<'a> {
    pub record: FreshRecord<'a>,
    pub verdict: Option<Verdict>,
}

impl<'a> Answer<'a> {
    pub fn write(&self, out: &mut Writer) {
        out.element(RECORD, |body| self.record.write(body));
        match self.verdict {
            None => {}
            Some(Verdict::Unopened) => out.element(UNOPENED, |body| body),
            Some(Verdict::Alive { floor, accepted }) => {
                out.element(ALIVE, |body| body.varint(floor).varint(accepted));
            }
            Some(Verdict::Gone { quiet, full }) => {
                out.element(GONE, |body| {
                    body.varint(quiet.as_micros() as u64).bytes(&[full.into()])
                });
            }
        }
    }

    pub fn parse(plaintext: &'a [u8]) -> Result<Self, Malformed> {
        let (mut elements, mut record, mut verdict) = (Reader(plaintext), None, None);
        while let Some((kind, mut body)) = elements.element()? {
            match kind {
                RECORD => record = Some(FreshRecord::read(body)?),
                UNOPENED => verdict = Some(Verdict::Unopened),
                ALIVE => {
                    let (floor, accepted) = (body.varint()?, body.varint()?);
                    verdict = Some(Verdict::Alive { floor, accepted });
                }
                GONE => {
                    let quiet = Duration::from_micros(body.varint()?);
                    verdict = Some(Verdict::Gone { quiet, full: body.byte()? != 0 });
                }
                unknown => skip_unknown(unknown)?,
            }
        }
        Ok(Self { record: record.ok_or(Malformed)?, verdict })
    }
}
