use minimalt_sodium::wipe;

/// The most that one application is read in one turn.
const SCRATCH_LEN: usize = 128 * 1024;

/// Where applications' bytes land on their way into a connection.
pub struct Scratch {
    bytes: Box<[u8]>,
    used: usize,
}

impl Scratch {
    pub fn new() -> Self {
        Self { bytes: vec![0; SCRATCH_LEN].into(), used: 0 }
    }

    pub fn take(&mut self, at_most: usize) -> &mut [u8] {
        let len = at_most.min(SCRATCH_LEN);
        self.used = self.used.max(len);
        &mut self.bytes[..len]
    }

    pub fn wipe(&mut self) {
        wipe(&mut self.bytes[..std::mem::take(&mut self.used)]);
    }
}
