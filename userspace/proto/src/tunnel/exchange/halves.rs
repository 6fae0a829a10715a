//! A public key or a ciphertext, in two frames, since neither is sure to fit one packet.

use crate::error::{Reject, Result};
use crate::rekey::Progress;
use crate::transport::{Outcome, Recovery, SentFrame};
use crate::wire::codec::Writer;
use crate::wire::frame::{Frame, KeyShare, MAX_SMALL_FRAME};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub(super) struct Outgoing<const LEN: usize> {
    exchange: u64,
    #[serde(with = "serde_bytes")]
    pub bytes: [u8; LEN],
    progress: [Progress; 2],
}

impl<const LEN: usize> Outgoing<LEN> {
    pub fn new(exchange: u64, bytes: [u8; LEN]) -> Self {
        Self { exchange, bytes, progress: [Progress::Due; 2] }
    }

    pub fn is_due(&self) -> bool {
        self.progress.contains(&Progress::Due)
    }

    pub fn has_arrived(&self) -> bool {
        self.progress == [Progress::Accepted; 2]
    }

    pub fn write(&mut self, out: &mut Writer, sent: &mut Recovery) {
        let halves = [false, true].into_iter().zip(self.bytes.chunks(LEN / 2));
        for ((is_second_half, bytes), progress) in halves.zip(&mut self.progress) {
            if *progress == Progress::Due && out.room() >= bytes.len() + MAX_SMALL_FRAME {
                *progress = Progress::Sent;
                Frame::KeyShare(KeyShare { exchange: self.exchange, is_second_half, bytes })
                    .write(out);
                sent.record(SentFrame::KeyShare { exchange: self.exchange, is_second_half });
            }
        }
    }

    pub fn on_outcome(&mut self, outcome: Outcome) {
        let (frame, progress) = match outcome {
            Outcome::Acked(frame) => (frame, Progress::Accepted),
            Outcome::Lost(frame) => (frame, Progress::Due),
        };
        if let SentFrame::KeyShare { exchange, is_second_half } = frame
            && let half = &mut self.progress[usize::from(is_second_half)]
            && exchange == self.exchange
            && *half != Progress::Accepted
        {
            *half = progress;
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Incoming<const LEN: usize> {
    #[serde(with = "serde_bytes")]
    bytes: [u8; LEN],
    has: [bool; 2],
}

impl<const LEN: usize> Incoming<LEN> {
    pub fn new() -> Self {
        Self { bytes: [0; LEN], has: [false; 2] }
    }

    pub fn add(&mut self, share: KeyShare) -> Result {
        let half = usize::from(share.is_second_half);
        let bytes = share.bytes.get(..LEN / 2).ok_or(Reject::Violation)?;
        if !std::mem::replace(&mut self.has[half], true) {
            self.bytes[half * LEN / 2..][..LEN / 2].copy_from_slice(bytes);
        }
        Ok(())
    }

    pub fn whole(&self) -> Option<&[u8; LEN]> {
        (self.has == [true; 2]).then_some(&self.bytes)
    }
}
