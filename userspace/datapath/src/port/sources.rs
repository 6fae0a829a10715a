//! How each path's last packet came in. What arrives through the kernel is answered through the
//! kernel, so that its NAT, IPsec and firewall state hold.

use foldhash::fast::RandomState;
use minimalt_proto::Path;
use std::hash::BuildHasher;

const PLACES: usize = 16_384;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Source {
    Kernel,
    Xdp { device: u32, queue: u16 },
}

/// Paths that share a place push each other out, and are then answered through the kernel.
pub(super) struct Sources {
    hasher: RandomState,
    /// With the high half of the path's hash.
    places: Box<[(u32, Source)]>,
}

impl Sources {
    pub fn new() -> Self {
        Self { hasher: RandomState::default(), places: vec![(0, Source::Kernel); PLACES].into() }
    }

    fn place(&mut self, path: Path) -> (&mut (u32, Source), u32) {
        let hash = self.hasher.hash_one(path);
        (&mut self.places[hash as usize % PLACES], (hash >> 32) as u32)
    }

    pub fn note(&mut self, path: Path, source: Source) {
        let (place, tag) = self.place(path);
        if source != Source::Kernel || place.0 == tag {
            *place = (tag, source);
        }
    }

    pub fn of(&mut self, path: Path) -> Source {
        let (&mut (held, source), tag) = self.place(path);
        if held == tag { source } else { Source::Kernel }
    }
}
