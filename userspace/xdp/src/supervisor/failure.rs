//! When to try a device again. Attaching resets some NICs, so after a refusal the device must change first.

use crate::nic::Device;
use minimalt_io::SetupError;
use std::time::{Duration, Instant};

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

#[derive(PartialEq)]
pub(super) enum Retry {
    Soon,
    /// When it differs from its next observed state, which is without the gate.
    AfterNextChange,
    UnlessUnchanged(Box<Device>),
}

impl Retry {
    pub fn unless_unchanged(device: &Device) -> Self {
        let mut device = device.clone();
        // Our own attempt makes another daemon rebuild its dispatcher, under a new ID.
        device.link.program = device.link.program.map(|(_, mode)| (0, mode));
        Self::UnlessUnchanged(Box::new(device))
    }
}

pub(super) struct Failure {
    pub error: SetupError,
    retry: Retry,
    pause: Duration,
    at: Instant,
}

impl Failure {
    pub fn new(error: SetupError, retry: Retry, earlier: Option<Self>) -> Self {
        let pause = earlier.map_or(FIRST_PAUSE, |earlier| (2 * earlier.pause).min(LONGEST_PAUSE));
        let retry = if error.is_transient { Retry::Soon } else { retry };
        Self { error, retry, pause, at: Instant::now() }
    }

    pub fn is_due(&mut self, device: &Device) -> bool {
        if self.retry == Retry::AfterNextChange {
            self.retry = Retry::unless_unchanged(device);
        }
        self.retry != Retry::unless_unchanged(device) && self.at.elapsed() >= self.pause
    }
}
