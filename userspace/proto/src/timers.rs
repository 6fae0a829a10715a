use crate::Time;
use crate::handles::Owner;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

/// One timer for each tunnel and lookup. The owner keeps the time that its timer is set to.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Timers(BTreeSet<(Time, Owner)>);

impl Timers {
    /// `NEVER` cancels the timer.
    pub fn set(&mut self, owner: Owner, timer: &mut Time, at: Time) {
        self.0.remove(&(std::mem::replace(timer, at), owner));
        if at != Time::NEVER {
            self.0.insert((at, owner));
        }
    }

    pub fn earliest(&self) -> Time {
        self.0.first().map_or(Time::NEVER, |(at, _)| *at)
    }

    pub fn pop_due(&mut self, now: Time) -> Option<Owner> {
        (self.earliest() <= now).then(|| self.0.pop_first())?.map(|(_, owner)| owner)
    }
}
