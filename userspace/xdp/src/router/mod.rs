//! The access router's programs, which translate between hosts' own addresses and one-time ones.

mod attach;
pub mod bindings;
pub mod cipher;
mod maps;

pub use attach::{Attachment, Interface};
pub use maps::Maps;

use crate::error::flatten;
use aya::programs::{ProgramFd, SchedClassifier, Xdp};
use aya::{Ebpf, EbpfLoader, include_bytes_aligned};
use std::io;

static OBJECT: &[u8] = include_bytes_aligned!(concat!(env!("OUT_DIR"), "/router.o"));
const EGRESS: &str = "mlt_egress";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Inside,
    Outside,
}

impl Side {
    pub const BOTH: [Self; 2] = [Self::Inside, Self::Outside];

    pub fn name(self) -> &'static str {
        match self {
            Self::Inside => "inside",
            Self::Outside => "outside",
        }
    }

    fn program(self) -> String {
        format!("mlt_{}", self.name())
    }
}

pub struct Programs(Ebpf);

impl Programs {
    /// They translate nothing until [`Maps::set_site`].
    pub fn load() -> io::Result<(Self, Maps)> {
        let mut object = EbpfLoader::new().btf(None).load(OBJECT).map_err(flatten)?;
        for side in Side::BOTH {
            let program = object.program_mut(&side.program()).expect("router.c defines it");
            <&mut Xdp>::try_from(program).and_then(Xdp::load).map_err(flatten)?;
        }
        let mut programs = Self(object);
        programs.egress().load().map_err(flatten)?;
        let maps = Maps::take(&mut programs.0)?;
        Ok((programs, maps))
    }

    pub fn xdp(&self, side: Side) -> &Xdp {
        self.0.program(&side.program()).and_then(|it| it.try_into().ok()).expect("it is loaded")
    }

    fn descriptor(&self, side: Side) -> io::Result<ProgramFd> {
        self.xdp(side).fd().map_err(flatten)?.try_clone()
    }

    fn egress(&mut self) -> &mut SchedClassifier {
        self.0.program_mut(EGRESS).and_then(|it| it.try_into().ok()).expect("router.c defines it")
    }
}
