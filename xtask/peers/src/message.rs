//! The exchange as a typed message: JSON in our RPC, and Protocol Buffers in gRPC.

use anyhow::{Result, ensure};
use minimalt_workload::{REPLY, REQUEST};
use serde::{Deserialize, Serialize};

#[derive(Clone, PartialEq, Serialize, Deserialize, prost::Message)]
pub struct Text {
    #[prost(string, tag = "1")]
    text: String,
}

impl Text {
    pub fn request() -> Self {
        Self { text: String::from_utf8_lossy(&REQUEST).into() }
    }

    pub fn reply() -> Self {
        Self { text: String::from_utf8_lossy(&REPLY).into() }
    }

    pub fn check_is_reply(&self) -> Result<()> {
        ensure!(self.text.as_bytes() == REPLY, "the reply differs");
        Ok(())
    }
}
