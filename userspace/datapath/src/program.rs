//! Loading the XDP gate, attaching it, and its maps.

use crate::batch::TunnelMap;
use crate::maps::{ConfigValue, GateStats, SAMPLES, SampleValue, Secrets};
use crate::steering::MAX_BLOCKED_PREFIXES;
use crate::table::KernelMaps;
use crate::xsk::Xsk;
use aya::maps::lpm_trie::LpmTrie;
use aya::maps::{Array, HashMap, Map, MapData, MapError, PerCpuArray, XskMap};
use aya::programs::{TestRun as _, TestRunOptions, Xdp};
use aya::{Ebpf, EbpfLoader, include_bytes_aligned};
use minimalt_proto::Time;
use minimalt_proto::wire::token::WINDOW_WORDS;
use std::error::Error;
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::time::Duration;

static OBJECT: &[u8] = include_bytes_aligned!(concat!(env!("OUT_DIR"), "/gate.o"));
const NAME: &str = "mlt_gate";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AttachMode {
    Native,
    Generic,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum XdpAction {
    Aborted,
    Drop,
    Pass,
    Transmit,
    Redirect,
}

/// What the gate made of a frame in `BPF_PROG_TEST_RUN`.
pub struct TestRun {
    pub action: XdpAction,
    pub frame: Vec<u8>,
    /// For one run, averaged over the repeats.
    pub duration: Duration,
}

pub(crate) type WindowMap = HashMap<MapData, u64, [u64; WINDOW_WORDS]>;

pub struct Program {
    object: Ebpf,
    pub(crate) config: Array<MapData, ConfigValue>,
    pub(crate) secrets: Array<MapData, Secrets>,
    pub(crate) blocked: LpmTrie<MapData, [u8; 16], u8>,
    sockets: XskMap<MapData>,
    tunnels: MapData,
    windows: MapData,
    filter: MapData,
    stats: PerCpuArray<MapData, GateStats>,
    load: Array<MapData, [u64; 3]>,
    samples: Array<MapData, SampleValue>,
    /// Never pinned, so the program goes when this process does.
    link: Option<OwnedFd>,
}

/// Keeps the kind of the system call's error, and the whole chain of causes as text.
pub(crate) fn flatten(error: impl Error + 'static) -> io::Error {
    let chain = || std::iter::successors(Some(&error as &dyn Error), |error| (*error).source());
    let cause = chain().find_map(|error| error.downcast_ref::<io::Error>());
    let text: Vec<_> = chain().map(ToString::to_string).collect();
    io::Error::new(cause.map_or(io::ErrorKind::Other, io::Error::kind), text.join(": "))
}

impl Program {
    pub fn load(max_ids: u32, queues: u32) -> io::Result<Self> {
        Self::load_with_slots(max_ids, 0, queues)
    }

    /// Each tunnel that uses one-time IDs takes a slot as well as its IDs.
    pub fn load_with_slots(max_ids: u32, max_slots: u32, queues: u32) -> io::Result<Self> {
        let mut object = EbpfLoader::new()
            .btf(None)
            .map_max_entries("mlt_tunnels", max_ids.saturating_add(max_slots))
            .map_max_entries("mlt_windows", max_slots.max(1))
            .map_max_entries("mlt_blocked", MAX_BLOCKED_PREFIXES as u32)
            .map_max_entries("mlt_xsks", queues)
            .load(OBJECT)
            .map_err(flatten)?;
        let program = object.program_mut(NAME).expect("gate.c defines it");
        <&mut Xdp>::try_from(program).and_then(Xdp::load).map_err(flatten)?;

        fn take<T: TryFrom<Map, Error = MapError>>(object: &mut Ebpf, name: &str) -> io::Result<T> {
            object.take_map(name).expect("maps.h defines it").try_into().map_err(flatten)
        }
        let [Some(Map::HashMap(tunnels)), Some(Map::HashMap(windows)), Some(Map::Array(filter))] =
            ["mlt_tunnels", "mlt_windows", "mlt_filter"].map(|name| object.take_map(name))
        else {
            unreachable!("maps.h defines them");
        };
        Ok(Self {
            config: take(&mut object, "mlt_config")?,
            secrets: take(&mut object, "mlt_secrets")?,
            blocked: take(&mut object, "mlt_blocked")?,
            sockets: take(&mut object, "mlt_xsks")?,
            stats: take(&mut object, "mlt_stats")?,
            load: take(&mut object, "mlt_load")?,
            samples: take(&mut object, "mlt_sample")?,
            tunnels,
            windows,
            filter,
            object,
            link: None,
        })
    }

    pub(crate) fn filter(&self) -> io::Result<crate::filter::Filter> {
        crate::filter::Filter::map(self.filter.fd().as_fd())
    }

    /// For a benchmark to call it from another program.
    pub fn descriptor(&self) -> io::Result<aya::programs::ProgramFd> {
        self.xdp().fd().map_err(flatten)?.try_clone()
    }

    fn xdp(&self) -> &Xdp {
        self.object.program(NAME).and_then(|program| program.try_into().ok()).expect("it loaded")
    }

    /// Makes the link itself: aya would fall back in silence to a netlink attachment, which outlives
    /// the process and can replace another program.
    pub fn attach(&mut self, interface: u32, mode: AttachMode) -> io::Result<()> {
        const BPF_LINK_CREATE: libc::c_int = 28;
        const BPF_XDP: u32 = 37;
        let flags = match mode {
            AttachMode::Generic => 1 << 1,
            AttachMode::Native => 1 << 2,
        };
        let program = self.xdp().fd().map_err(flatten)?.as_fd().as_raw_fd();
        let request: [u32; 4] = [program as u32, interface, BPF_XDP, flags];
        // SAFETY: the request is the first four fields of bpf_attr's link_create, and the kernel
        // takes the rest as zero.
        let link = unsafe {
            libc::syscall(libc::SYS_bpf, BPF_LINK_CREATE, &request, size_of_val(&request))
        };
        if link < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the call returned a new descriptor that nothing else owns.
        self.link = Some(unsafe { OwnedFd::from_raw_fd(link as i32) });
        Ok(())
    }

    /// The gate steers that queue's packets to the socket for as long as it is open.
    pub fn bind_socket(
        &mut self,
        interface: u32,
        queue: u32,
        frames: u32,
        zero_copy: bool,
    ) -> io::Result<Xsk> {
        let socket = Xsk::bind(interface, queue, frames, zero_copy)?;
        self.sockets.set(queue, socket.as_raw_fd(), 0).map_err(flatten)?;
        Ok(socket)
    }

    pub(crate) fn worker_maps(&self) -> io::Result<KernelMaps> {
        let reopen = |map: &MapData| map.fd().as_fd().try_clone_to_owned();
        let windows =
            MapData::from_fd(reopen(&self.windows)?).and_then(|data| Map::HashMap(data).try_into());
        Ok(KernelMaps {
            tunnels: TunnelMap::new(reopen(&self.tunnels)?),
            capacity: self.tunnels.info().map_err(flatten)?.max_entries(),
            windows: windows.map_err(flatten)?,
            filter: self.filter()?,
        })
    }

    pub fn stats(&self) -> GateStats {
        self.stats.get(&0, 0).map(|cpus| cpus.iter().copied().sum()).unwrap_or_default()
    }

    pub(crate) fn puzzles_until(&self) -> Time {
        Time::from_nanos(self.load.get(&0, 0).map_or(0, |[_, _, until]| until))
    }

    pub(crate) fn samples(&self) -> impl Iterator<Item = SampleValue> {
        (0..SAMPLES).filter_map(|index| self.samples.get(&index, 0).ok())
    }

    /// Runs the gate on a frame without a network.
    pub fn test_run(&self, frame: &[u8], repeat: u32) -> io::Result<TestRun> {
        let mut out = vec![0; frame.len() + 256];
        let options = TestRunOptions {
            data_in: Some(frame),
            data_out: Some(&mut out),
            repeat,
            ..Default::default()
        };
        let result = self.xdp().test_run(options).map_err(flatten)?;
        out.truncate(result.data_size_out as usize);
        let action = match result.return_value {
            1 => XdpAction::Drop,
            2 => XdpAction::Pass,
            3 => XdpAction::Transmit,
            4 => XdpAction::Redirect,
            _ => XdpAction::Aborted,
        };
        Ok(TestRun { action, frame: out, duration: result.duration })
    }
}
