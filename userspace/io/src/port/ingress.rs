//! How each path's last packet arrived. What arrives through the kernel is answered through the
//! kernel, so that its NAT, IPsec and firewall state apply.

use crate::carrier::Ingress;
use foldhash::fast::RandomState;
use minimalt_proto::Path;
use std::hash::BuildHasher;

const ENTRIES: usize = 16_384;

/// Direct-mapped. A path that another has evicted is answered through the kernel.
pub(super) struct IngressCache {
    hasher: RandomState,
    /// Tagged with the high half of the path's hash.
    entries: Box<[(u32, Option<Ingress>)]>,
}

impl IngressCache {
    pub fn new() -> Self {
        Self { hasher: RandomState::default(), entries: vec![(0, None); ENTRIES].into() }
    }

    fn index_and_tag(&self, path: Path) -> (usize, u32) {
        let hash = self.hasher.hash_one(path);
        (hash as usize % ENTRIES, (hash >> 32) as u32)
    }

    pub fn set(&mut self, path: Path, ingress: Option<Ingress>) {
        let (index, tag) = self.index_and_tag(path);
        if ingress.is_some() || self.entries[index].0 == tag {
            self.entries[index] = (tag, ingress);
        }
    }

    pub fn get(&self, path: Path) -> Option<Ingress> {
        let (index, tag) = self.index_and_tag(path);
        self.entries[index].1.filter(|_| self.entries[index].0 == tag)
    }
}
