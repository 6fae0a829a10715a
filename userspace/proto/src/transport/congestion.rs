//! A path's congestion controller, which is made only once the path is busy.

use super::bbr::Bbr;
use super::controller::{Controller, INITIAL_WINDOW};
use super::cubic::Cubic;
use super::rtt::Rtt;
use crate::{Algorithm, Time};

/// Most tunnels never fill half of the initial window, and so need no controller's memory or time.
pub(super) struct Congestion {
    algorithm: Algorithm,
    pub controller: Option<Box<dyn Controller>>,
}

impl Congestion {
    pub fn new(algorithm: Algorithm) -> Self {
        Self { algorithm, controller: None }
    }

    pub fn window(&self) -> u64 {
        self.controller.as_ref().map_or(INITIAL_WINDOW, |controller| controller.window())
    }

    pub fn start(&mut self, now: Time, rtt: &Rtt) -> &mut dyn Controller {
        &mut **self.controller.get_or_insert_with(|| match self.algorithm {
            Algorithm::Bbr => {
                // The second half is paced, which takes a measured round trip.
                let window = if rtt.is_measured() { 2 * INITIAL_WINDOW } else { INITIAL_WINDOW };
                Box::new(Bbr::new(now, rtt.smoothed(), window as f64))
            }
            Algorithm::Cubic => Box::new(Cubic::new()),
        })
    }
}
