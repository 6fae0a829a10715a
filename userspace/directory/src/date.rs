use serde::{Deserialize, Serialize};
use std::fmt;
use std::time::{Duration, SystemTime};

/// The time since 1970.
pub fn wall_clock() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// Seconds since 1970.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Date(pub u64);

impl Date {
    /// The end of the year 9999, which is as far as X.509 goes.
    pub(crate) const LAST: u64 = 253_402_300_799;

    pub fn now() -> Self {
        Self(wall_clock().as_secs())
    }
}

impl fmt::Display for Date {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = SystemTime::UNIX_EPOCH + Duration::from_secs(self.0.min(Self::LAST));
        humantime::format_rfc3339_seconds(time).fmt(f)
    }
}
