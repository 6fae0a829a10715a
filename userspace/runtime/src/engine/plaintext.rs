use minimalt_sodium::wipe;
use serde::{Deserialize, Serialize};

/// A queue of an application's bytes, which are wiped as they leave it.
#[derive(Default, Serialize, Deserialize)]
pub struct Plaintext(#[serde(with = "serde_bytes")] Vec<u8>);

impl Plaintext {
    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn push(&mut self, bytes: &[u8]) {
        if self.0.len() + bytes.len() > self.0.capacity() {
            // Growing in place might leave a copy behind.
            *self = Self([&self.0, bytes].concat());
        } else {
            self.0.extend(bytes);
        }
    }

    pub fn consume(&mut self, len: usize) {
        if len > 0 {
            self.0.copy_within(len.., 0);
            let left = self.0.len() - len;
            wipe(&mut self.0[left..]);
            self.0.truncate(left);
        }
    }
}

impl From<Vec<u8>> for Plaintext {
    fn from(bytes: Vec<u8>) -> Self {
        Self(bytes)
    }
}

impl Drop for Plaintext {
    fn drop(&mut self) {
        wipe(&mut self.0);
    }
}
