//! Passes the gate's place on each device to another daemon, without detaching it.

use super::Supervisor;
use crate::{AttachMode, syscalls};
use minimalt_io::handover::Descriptor;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

/// For the workers to read what the gate had already steered to their sockets.
const DRAIN: Duration = Duration::from_millis(2);

/// What only the daemon that attached the gate can know of a device.
#[derive(Serialize, Deserialize)]
pub(super) struct SavedAttachment {
    pub mode: AttachMode,
    /// `None` in a dispatcher, which the successor joins before this daemon leaves it.
    pub link: Option<Descriptor>,
    pub has_own_queues: bool,
    pub has_only_usual_queues: bool,
    pub queues_seen: u32,
    pub zero_copy_has_failed: bool,
}

/// By the device's index.
#[derive(Default, Serialize, Deserialize)]
pub struct Attachments(pub(super) BTreeMap<u32, SavedAttachment>);

impl Supervisor {
    /// Frees the queues for a successor. The gate stays, and passes packets to the UDP socket.
    pub fn suspend(&mut self) -> io::Result<Attachments> {
        self.is_suspended = true;
        self.attached.values_mut().for_each(|one| one.forget_settings(&self.cx));
        if !self.attached.is_empty() {
            std::thread::sleep(DRAIN);
        }
        self.attached.values_mut().for_each(|one| one.close_sockets(&mut self.cx));
        let saved = self.attached.iter().map(|(index, one)| Ok((*index, one.save()?)));
        saved.collect::<io::Result<_>>().map(Attachments)
    }

    /// After a successor has failed.
    pub fn resume(&mut self) {
        self.is_suspended = false;
        let cx = &mut self.cx;
        let broken = self.attached.extract_if(.., |_, one| one.configure(cx).is_err());
        // The next poll attaches these anew, and reports why if it cannot.
        Vec::from_iter(broken).into_iter().for_each(|(_, one)| one.close(cx));
    }

    /// Puts this daemon's gate where its predecessor's is, and binds the queues.
    pub fn adopt(&mut self, Attachments(mut inherited): Attachments) -> io::Result<()> {
        let gate = self.cx.program.descriptor()?;
        inherited.retain(|_, SavedAttachment { link, mode, .. }| {
            self.cx.options.attach.is_none_or(|wanted| wanted == *mode)
                && link
                    .iter()
                    .all(|link| syscalls::update_link(link.0.as_fd(), gate.as_fd()).is_ok())
        });
        (self.cx.inherited, self.cx.workers_are_running) = (inherited, true);
        let reconciled = self.reconcile(true);
        self.cx.inherited.clear();
        reconciled
    }
}
