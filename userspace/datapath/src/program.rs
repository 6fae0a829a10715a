//! Loading the XDP gate, and its maps.

use crate::attach::dispatcher;
use crate::batch::TunnelMap;
use crate::maps::{
    ConfigValue, Delivery, DeviceSettings, DeviceValue, GateStats, MAX_QUEUES, SAMPLES,
    SampleValue, Secrets,
};
use crate::steering::MAX_BLOCKED_PREFIXES;
use crate::table::KernelMaps;
use crate::xsk::{Shape, Socket};
use crate::{SetupError, Sharing};
use aya::maps::lpm_trie::LpmTrie;
use aya::maps::{Array, HashMap, Map, MapData, MapError, PerCpuArray, XskMap};
use aya::programs::{Extension, ProgramFd, TestRun as _, TestRunOptions, Xdp};
use aya::{Ebpf, EbpfLoader, include_bytes_aligned};
use minimalt_proto::Time;
use minimalt_proto::wire::token::WINDOW_WORDS;
use std::error::Error;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

static OBJECT: &[u8] = include_bytes_aligned!(concat!(env!("OUT_DIR"), "/gate.o"));
const NAME: &str = "mlt_gate";
pub(crate) const SHARED_NAME: &str = "mlt_gate_shared";
const LINKED_NAME: &str = "mlt_gate_linked";
/// Test runs arrive on the first queue of this interface.
const LOOPBACK: u32 = 1;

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
    devices: HashMap<MapData, u32, DeviceValue>,
    delivery: PerCpuArray<MapData, Delivery>,
    solutions: MapData,
    tunnels: MapData,
    windows: MapData,
    filter: MapData,
    stats: PerCpuArray<MapData, GateStats>,
    load: Array<MapData, [u64; 3]>,
    samples: Array<MapData, SampleValue>,
}

/// Keeps the kind of the system call's error, and the whole chain of causes as text.
pub(crate) fn flatten(error: impl Error + 'static) -> io::Error {
    let chain = || std::iter::successors(Some(&error as &dyn Error), |error| (*error).source());
    let cause = chain().find_map(|error| error.downcast_ref::<io::Error>());
    let text: Vec<_> = chain().map(ToString::to_string).collect();
    io::Error::new(cause.map_or(io::ErrorKind::Other, io::Error::kind), text.join(": "))
}

impl Program {
    /// Each tunnel that uses one-time IDs takes a slot as well as its IDs.
    pub fn load(max_ids: u32, max_slots: u32) -> io::Result<Self> {
        let mut object = EbpfLoader::new()
            .btf(None)
            .map_max_entries("mlt_tunnels", max_ids.saturating_add(max_slots))
            .map_max_entries("mlt_windows", max_slots.max(1))
            .map_max_entries("mlt_blocked", MAX_BLOCKED_PREFIXES as u32)
            .extension(SHARED_NAME)
            .extension(LINKED_NAME)
            .load(OBJECT)
            .map_err(flatten)?;
        let program = object.program_mut(NAME).expect("gate.c defines it");
        <&mut Xdp>::try_from(program).and_then(Xdp::load).map_err(flatten)?;

        fn take<T: TryFrom<Map, Error = MapError>>(object: &mut Ebpf, name: &str) -> io::Result<T> {
            object.take_map(name).expect("maps.h defines it").try_into().map_err(flatten)
        }
        let [tunnels, windows, filter, solutions] =
            ["mlt_tunnels", "mlt_windows", "mlt_filter", "mlt_solutions"].map(|name| match object
                .take_map(name)
            {
                Some(Map::HashMap(data) | Map::Array(data)) => data,
                _ => unreachable!("maps.h defines it"),
            });
        Ok(Self {
            config: take(&mut object, "mlt_config")?,
            secrets: take(&mut object, "mlt_secrets")?,
            blocked: take(&mut object, "mlt_blocked")?,
            sockets: take(&mut object, "mlt_xsks")?,
            devices: take(&mut object, "mlt_devices")?,
            delivery: take(&mut object, "mlt_delivery")?,
            stats: take(&mut object, "mlt_stats")?,
            load: take(&mut object, "mlt_load")?,
            samples: take(&mut object, "mlt_sample")?,
            tunnels,
            windows,
            filter,
            solutions,
            object,
        })
    }

    pub(crate) fn filter(&self) -> io::Result<crate::filter::Filter> {
        crate::filter::Filter::map(self.filter.fd().as_fd())
    }

    pub(crate) fn solutions(&self) -> BorrowedFd<'_> {
        self.solutions.fd().as_fd()
    }

    /// Loads the gate again, with the same maps, as a member for any dispatcher and for ours.
    pub fn load_shared(&mut self, sharing: Sharing) -> Result<[ProgramFd; 2], SetupError> {
        if sharing == Sharing::Off {
            return Err(SetupError::new("xdp.share is false", "remove that key"));
        }
        if dispatcher::pin_folder().is_none() {
            let fix = "`mount -t bpf bpf /sys/fs/bpf`, or name one in LIBXDP_BPFFS";
            return Err(SetupError::new("no BPF file system is mounted", fix));
        }
        let mut load = |name| {
            let program = self.object.program_mut(name).expect("gate.c defines it");
            let member: &mut Extension = program.try_into().map_err(flatten)?;
            member.load(dispatcher::load_empty()?, dispatcher::NAME).map_err(flatten)?;
            member.fd().map_err(flatten)?.try_clone()
        };
        load(SHARED_NAME).and_then(|shared| Ok([shared, load(LINKED_NAME)?])).map_err(|error| {
            tracing::debug!("{error}");
            // Listing programs takes the same capability.
            match aya::programs::loaded_programs().next() {
                Some(Ok(_)) => SetupError::new(
                    format!("the kernel does not load extension programs: {}", error.kind()),
                    "use one that has BTF and allows them",
                ),
                _ => SetupError::new("the daemon lacks CAP_SYS_ADMIN", "grant it"),
            }
        })
    }

    pub fn descriptor(&self) -> io::Result<ProgramFd> {
        self.xdp().fd().map_err(flatten)?.try_clone()
    }

    fn xdp(&self) -> &Xdp {
        self.object.program(NAME).and_then(|program| program.try_into().ok()).expect("it loaded")
    }

    /// Until then, and after [`Self::forget_device`], the gate sends nothing from that device, and
    /// redirects nothing.
    pub(crate) fn set_device(
        &mut self,
        index: u32,
        slot: u16,
        settings: &DeviceSettings,
    ) -> io::Result<()> {
        self.devices.insert(index, settings.to_map(slot), 0).map_err(flatten)
    }

    pub(crate) fn forget_device(&mut self, index: u32) {
        // It fails only if there is no entry.
        let _ = self.devices.remove(&index);
    }

    /// The gate steers that queue's packets to the socket for as long as it is open.
    pub(crate) fn set_socket(&mut self, slot: u16, socket: &Socket) -> io::Result<()> {
        let place = u32::from(slot) * MAX_QUEUES + socket.queue();
        self.sockets.set(place, socket.as_raw_fd(), 0).map_err(flatten)
    }

    /// Over all CPUs, since [`Self::clear_delivery`].
    pub(crate) fn delivery(&self, slot: u16) -> Delivery {
        let by_cpu = self.delivery.get(&slot.into(), 0);
        by_cpu
            .map(|cpus| cpus.iter().fold(Delivery::default(), Delivery::merge))
            .unwrap_or_default()
    }

    pub(crate) fn clear_delivery(&mut self, slot: u16) -> io::Result<()> {
        let cpus = aya::util::nr_cpus().map_err(|(_, error)| error)?;
        let zeroes = vec![Delivery::default(); cpus].try_into()?;
        self.delivery.set(slot.into(), zeroes, 0).map_err(flatten)
    }

    /// Makes [`Self::test_run`] act as on a device with a socket, for as long as the result is
    /// kept. The socket is bound to the loopback of the calling thread's namespace.
    pub fn prepare_test_runs(&mut self, device: &DeviceSettings) -> io::Result<Arc<Socket>> {
        let socket = Socket::bind(Socket::unbound()?, LOOPBACK, 0, Shape::SMALL)?;
        self.set_socket(0, &socket)?;
        self.set_device(LOOPBACK, 0, device).map(|()| socket)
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
