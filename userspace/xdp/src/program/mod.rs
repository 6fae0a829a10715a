//! Loads the XDP gate, and reads and writes its maps.

mod filter;
mod table;

use crate::Sharing;
use crate::attach::dispatcher::{self, SHARED_NAME};
use crate::error::flatten;
use crate::mapping::Mapping;
use crate::syscalls::TunnelMap;
use crate::xsk::{Socket, SocketConfig};
use aya::maps::lpm_trie::{Key, LpmTrie};
use aya::maps::{Array, HashMap, Map, MapData, MapError, PerCpuArray, XskMap};
use aya::programs::{Extension, ProgramFd, TestRun as _, TestRunOptions, Xdp};
use aya::{Ebpf, EbpfLoader, include_bytes_aligned};
use bytemuck::Zeroable;
use filter::Filter;
use minimalt_io::bindings::*;
use minimalt_io::{
    GateStats, KernelGate, KernelTable, MAX_BLOCKED_PREFIXES, SetupError, SolutionMemory,
};
use minimalt_proto::Time;
use minimalt_proto::limits::MAX_PACKET;
use parking_lot::Mutex;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::Duration;
use table::Table;

static OBJECT: &[u8] = include_bytes_aligned!(concat!(env!("OUT_DIR"), "/gate.o"));
const NAME: &str = "mlt_gate";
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

/// The result of `BPF_PROG_TEST_RUN`.
pub struct TestRun {
    pub action: XdpAction,
    pub frame: Vec<u8>,
    /// For one run, averaged over the repeats.
    pub duration: Duration,
}

/// What the XDP gate knows of a device.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DeviceSettings {
    /// The longest UDP payload that its sockets take.
    pub max_packet: u16,
    pub takes_multi_buffer: bool,
    pub daemon_sends_puzzles: bool,
    /// Frames with any other tag are left to the kernel.
    pub vlans: Vec<u16>,
}

impl Default for DeviceSettings {
    fn default() -> Self {
        let (max_packet, vlans) = (MAX_PACKET as u16, Vec::new());
        Self { max_packet, takes_multi_buffer: false, daemon_sends_puzzles: false, vlans }
    }
}

#[repr(transparent)]
#[derive(Clone, Copy)]
pub(crate) struct Plain<T>(pub T);

#[allow(unsafe_code, reason = "aya has a trait of its own for plain data")]
// SAFETY: `bytemuck::Pod` promises all that this trait requires.
unsafe impl<T: bytemuck::Pod> aya::Pod for Plain<T> {}

pub(crate) fn take_map<T: TryFrom<Map, Error = MapError>>(
    object: &mut Ebpf,
    name: &str,
) -> io::Result<T> {
    object.take_map(name).expect("maps.h defines it").try_into().map_err(flatten)
}

/// The maps that are read and written an entry at a time, off the packet path.
struct Maps {
    config: Array<MapData, Plain<mlt_config>>,
    secrets: Array<MapData, Plain<mlt_secrets>>,
    blocked: LpmTrie<MapData, [u8; 16], u8>,
    sockets: XskMap<MapData>,
    devices: HashMap<MapData, u32, Plain<mlt_device>>,
    delivery: PerCpuArray<MapData, Plain<mlt_delivery>>,
    stats: PerCpuArray<MapData, Plain<mlt_stats>>,
    load: Array<MapData, Plain<mlt_load>>,
    samples: Array<MapData, Plain<mlt_sample>>,
}

pub struct Program {
    object: Ebpf,
    maps: Mutex<Maps>,
}

impl Program {
    /// A tunnel that uses one-time IDs takes one entry in addition to those of its IDs.
    pub fn load(max_ids: u32, max_token_tunnels: u32) -> io::Result<Self> {
        let mut object = EbpfLoader::new()
            .btf(None)
            .map_max_entries("mlt_tunnels", max_ids.saturating_add(max_token_tunnels))
            .map_max_entries("mlt_windows", max_token_tunnels.max(1))
            .map_max_entries("mlt_blocked", MAX_BLOCKED_PREFIXES as u32)
            .extension(SHARED_NAME)
            .extension(LINKED_NAME)
            .load(OBJECT)
            .map_err(flatten)?;
        let program = object.program_mut(NAME).expect("gate.c defines it");
        <&mut Xdp>::try_from(program).and_then(Xdp::load).map_err(flatten)?;

        let maps = Maps {
            config: take_map(&mut object, "mlt_config")?,
            secrets: take_map(&mut object, "mlt_secrets")?,
            blocked: take_map(&mut object, "mlt_blocked")?,
            sockets: take_map(&mut object, "mlt_xsks")?,
            devices: take_map(&mut object, "mlt_devices")?,
            delivery: take_map(&mut object, "mlt_delivery")?,
            stats: take_map(&mut object, "mlt_stats")?,
            load: take_map(&mut object, "mlt_load")?,
            samples: take_map(&mut object, "mlt_sample")?,
        };
        Ok(Self { object, maps: Mutex::new(maps) })
    }

    /// One of the maps that are not in [`Maps`].
    fn map(&self, name: &str) -> &MapData {
        match self.object.map(name) {
            Some(Map::HashMap(data) | Map::Array(data)) => data,
            _ => unreachable!("maps.h defines {name}"),
        }
    }

    fn reopen(&self, name: &str) -> io::Result<MapData> {
        MapData::from_fd(self.map(name).fd().as_fd().try_clone_to_owned()?).map_err(flatten)
    }

    fn filter(&self) -> io::Result<Filter> {
        Filter::map(self.map("mlt_filter").fd().as_fd())
    }

    /// Loads the gate again, with the same maps, once as a member of any dispatcher and once of ours.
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

    /// On a device without settings, the gate neither sends nor redirects. `row` is the device's own
    /// in `mlt_xsks` and `mlt_delivery`.
    pub(crate) fn set_device(
        &self,
        index: u32,
        row: u16,
        settings: &DeviceSettings,
    ) -> io::Result<()> {
        let mut device = mlt_device {
            row,
            max_packet: settings.max_packet,
            takes_multi_buffer: settings.takes_multi_buffer.into(),
            daemon_sends_puzzles: settings.daemon_sends_puzzles.into(),
            has_vlans: (!settings.vlans.is_empty()).into(),
            ..Zeroable::zeroed()
        };
        for id in settings.vlans.iter().map(|id| usize::from(*id) % VLAN_IDS as usize) {
            device.vlans[id / 64] |= 1 << (id % 64);
        }
        self.maps.lock().devices.insert(index, Plain(device), 0).map_err(flatten)
    }

    pub(crate) fn forget_device(&self, index: u32) {
        // It fails only if there is no entry.
        let _ = self.maps.lock().devices.remove(&index);
    }

    /// Zeroes the row's delivery counts. The gate steers to each socket for as long as it is open.
    pub(crate) fn set_sockets(&self, row: u16, sockets: &[Arc<Socket>]) -> io::Result<()> {
        let (mut maps, cpus) =
            (self.maps.lock(), aya::util::nr_cpus().map_err(|(_, error)| error)?);
        let zeroes = vec![Plain(Zeroable::zeroed()); cpus].try_into()?;
        maps.delivery.set(row.into(), zeroes, 0).map_err(flatten)?;
        sockets.iter().try_for_each(|socket| {
            let index = u32::from(row) * MAX_QUEUES + socket.queue;
            maps.sockets.set(index, socket.as_raw_fd(), 0).map_err(flatten)
        })
    }

    /// Over all CPUs, since [`Self::set_sockets`].
    pub(crate) fn delivery(&self, row: u16) -> mlt_delivery {
        let (by_cpu, mut total) =
            (self.maps.lock().delivery.get(&row.into(), 0), mlt_delivery::zeroed());
        for Plain(cpu) in by_cpu.iter().flat_map(|cpus| cpus.iter()) {
            total.redirected += cpu.redirected;
            total.queues_wanted = total.queues_wanted.max(cpu.queues_wanted);
        }
        total
    }

    /// Makes [`Self::test_run`] act as on a device with a socket, for as long as the result is
    /// kept. The socket is bound to the loopback of the calling thread's namespace.
    pub fn prepare_test_runs(&self, device: &DeviceSettings) -> io::Result<Arc<Socket>> {
        let socket = Socket::bind(Socket::unbound()?, LOOPBACK, 0, SocketConfig::SMALL)?;
        self.set_sockets(0, std::slice::from_ref(&socket))?;
        self.set_device(LOOPBACK, 0, device).map(|()| socket)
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

impl KernelGate for Program {
    fn configure(&self, config: &mlt_config, secrets: &mlt_secrets) -> io::Result<()> {
        let mut maps = self.maps.lock();
        maps.secrets.set(0, Plain(*secrets), 0).map_err(flatten)?;
        maps.config.set(0, Plain(*config), 0).map_err(flatten)
    }

    fn set_blocked(&self, address: [u8; 16], prefix_len: u8, blocked: bool) -> io::Result<()> {
        let (key, trie) = (Key::new(prefix_len.into(), address), &mut self.maps.lock().blocked);
        if blocked { trie.insert(&key, 1, 0) } else { trie.remove(&key) }.map_err(flatten)
    }

    fn stats(&self) -> GateStats {
        let by_cpu = self.maps.lock().stats.get(&0, 0);
        by_cpu.iter().flat_map(|cpus| cpus.iter()).map(|cpu| GateStats(bytemuck::cast(cpu.0))).sum()
    }

    fn puzzles_until(&self) -> Time {
        Time::from_nanos(self.maps.lock().load.get(&0, 0).map_or(0, |load| load.0.puzzles_until_ns))
    }

    fn samples(&self) -> Vec<mlt_sample> {
        self.maps.lock().samples.iter().flatten().map(|sample| sample.0).collect()
    }

    fn solutions(&self) -> io::Result<SolutionMemory> {
        let len = 8 * (SOLUTION_BUCKETS * SOLUTION_WAYS) as usize;
        Ok(Box::new(Mapping::of(self.map("mlt_solutions").fd().as_fd(), 0, len)?))
    }

    fn table(&self) -> io::Result<Box<dyn KernelTable>> {
        let tunnels = self.map("mlt_tunnels");
        Ok(Box::new(Table {
            tunnels: TunnelMap::new(tunnels)?,
            capacity: tunnels.info().map_err(flatten)?.max_entries(),
            windows: Map::HashMap(self.reopen("mlt_windows")?).try_into().map_err(flatten)?,
            filter: self.filter()?,
            keys: Vec::new(),
            values: Vec::new(),
        }))
    }
}
