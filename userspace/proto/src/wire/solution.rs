use serde::{Deserialize, Serialize};

/// A solved puzzle. A first packet's header can carry one.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Solution {
    pub bits: u8,
    pub time: u32,
    /// The paper's `r`.
    pub secret: [u8; 16],
}
