//! A path's congestion controller, which is made only once the path is busy.

use super::bbr::Bbr;
use super::controller::{Controller, INITIAL_WINDOW};
use super::cubic::Cubic;
use super::rtt::Rtt;
use crate::{Algorithm, Time};
use serde::{Deserialize, Serialize};
use std::ops::{Deref, DerefMut};

/// Most tunnels never fill half of the initial window, and so need no controller's memory or time.
#[derive(Serialize, Deserialize)]
pub(super) struct Congestion {
    algorithm: Algorithm,
    pub controller: Option<AnyController>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum AnyController {
    Bbr(Box<Bbr>),
    Cubic(Box<Cubic>),
}

impl Deref for AnyController {
    type Target = dyn Controller;

    fn deref(&self) -> &Self::Target {
        match self {
            Self::Bbr(bbr) => &**bbr,
            Self::Cubic(cubic) => &**cubic,
        }
    }
}

impl DerefMut for AnyController {
    fn deref_mut(&mut self) -> &mut Self::Target {
        match self {
            Self::Bbr(bbr) => &mut **bbr,
            Self::Cubic(cubic) => &mut **cubic,
        }
    }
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
                AnyController::Bbr(Box::new(Bbr::new(now, rtt.smoothed(), window as f64)))
            }
            Algorithm::Cubic => AnyController::Cubic(Box::new(Cubic::new())),
        })
    }
}
