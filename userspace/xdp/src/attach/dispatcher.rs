//! libxdp's dispatcher protocol. A dispatcher cannot change, so each change builds a new one, pins
//! its members where other programs look for them, and swaps it in.

use crate::error::flatten;
use crate::nic::Link;
use crate::{AttachMode, Sharing, syscalls};
use aya::maps::{Array, Map, MapData};
use aya::programs::links::FdLink;
use aya::programs::{Extension, ProgramError, ProgramFd, ProgramInfo, Xdp, loaded_programs};
use aya::{EbpfLoader, include_bytes_aligned};
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub(crate) const NAME: &str = "xdp_dispatcher";
/// The program that is pinned as the gate in a dispatcher.
pub(crate) const SHARED_NAME: &str = "mlt_gate_shared";
const MAGIC: u8 = 236;
const MAX_MEMBERS: usize = 10;
/// libxdp's default. xdp-filter has 10, and so runs first.
const PRIORITY: u32 = 50;
/// The next member runs after XDP_PASS, and after an empty position.
const CONTINUE_ON: u32 = 1 << 2 | 1 << 31;
const HAS_FRAGS: u32 = 1 << 5;
const DEVICE_BOUND: u32 = 1 << 6;
/// libxdp locks only while it pins, so it may swap a dispatcher in between our read and our swap.
const ATTEMPTS: usize = 10;
const LOCK_TRIES: usize = 500;
const LOCK_PAUSE: Duration = Duration::from_millis(10);

struct Member {
    program: ProgramFd,
    id: u32,
    is_gate: bool,
    continue_on: u32,
    priority: u32,
    flags: u32,
}

struct Dispatcher {
    id: u32,
    program: ProgramFd,
    folder: PathBuf,
    version: u8,
    mode: AttachMode,
    members: Vec<Member>,
}

/// Where libxdp pins, if a BPF file system is mounted there.
pub(crate) fn pin_folder() -> Option<PathBuf> {
    let mount = std::env::var_os("LIBXDP_BPFFS").map_or("/sys/fs/bpf".into(), PathBuf::from);
    let is_mounted = statfs(&mount).is_ok_and(|found| found.filesystem_type() == BPF_FS_MAGIC);
    is_mounted.then(|| mount.join("xdp"))
}

fn find_program(id: u32) -> io::Result<ProgramInfo> {
    let mut found = loaded_programs().filter_map(Result::ok);
    found.find(|info| info.id() == id).ok_or_else(|| io::ErrorKind::AlreadyExists.into())
}

/// It needs CAP_SYS_ADMIN.
pub fn is_dispatcher(program: u32) -> bool {
    find_program(program).is_ok_and(|info| info.name() == NAME.as_bytes())
}

/// Returns the program and its ID.
fn load(version: u8, members: &[Member]) -> io::Result<(ProgramFd, u32)> {
    macro_rules! object {
        ($name:literal) => {
            include_bytes_aligned!(concat!(env!("OUT_DIR"), "/dispatcher-", $name, ".o"))
        };
    }
    let has_frags = members.iter().all(|member| member.flags & HAS_FRAGS != 0);
    let object = match (version, has_frags) {
        (2, false) => object!("2-xdp"),
        (2, true) => object!("2-xdp.frags"),
        (_, false) => object!("3-xdp"),
        (_, true) => object!("3-xdp.frags"),
    };
    let mut config =
        vec![u32::from_ne_bytes([MAGIC, version, members.len() as u8, has_frags.into()])];
    for field in [|m: &Member| m.continue_on, |m: &Member| m.priority, |m: &Member| m.flags] {
        config.extend((0..MAX_MEMBERS).map(|position| members.get(position).map_or(0, field)));
    }
    config.extend((version >= 3).then_some(0));
    let mut loader = EbpfLoader::new();
    let mut object = loader
        .btf(None)
        .override_global("conf", &config[..], true)
        .load(object)
        .map_err(flatten)?;
    let program = object.program_mut(NAME).expect("dispatcher.c defines it");
    let program: &mut Xdp = program.try_into().map_err(flatten)?;
    program.load().map_err(flatten)?;
    Ok((program.fd().map_err(flatten)?.try_clone()?, program.info().map_err(flatten)?.id()))
}

/// A member is verified against some dispatcher, and can then join any.
pub(crate) fn load_empty() -> io::Result<ProgramFd> {
    load(Sharing::Version2 as u8, &[]).map(|(program, _)| program)
}

/// The first 31 words of a dispatcher's only map, if it is of a version that we can rebuild.
fn read_config(info: &ProgramInfo) -> Option<[u32; 31]> {
    let &[id] = &info.map_ids().ok()??[..] else { return None };
    let map = Map::Array(MapData::from_id(id).ok()?);
    let version_2 = Array::<_, [u32; 31]>::try_from(&map).ok().map(|map| map.get(&0, 0).ok());
    let config = version_2.unwrap_or_else(|| {
        Array::<_, [u32; 32]>::try_from(&map).ok()?.get(&0, 0).ok()?.first_chunk().copied()
    })?;
    matches!(config[0].to_ne_bytes(), [MAGIC, 2 | 3, 0..=10, _]).then_some(config)
}

fn pin_path(folder: &Path, position: usize, kind: &str) -> PathBuf {
    folder.join(format!("prog{position}-{kind}"))
}

impl Dispatcher {
    /// Fails with EBUSY if the device has a program that is not a dispatcher that we can join.
    fn on(pins: &Path, device: u32) -> io::Result<Option<Self>> {
        let program = match Link::get(device) {
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => None,
            link => link?.program,
        };
        let Some((id, mode)) = program else { return Ok(None) };
        let busy = || io::Error::from_raw_os_error(libc::EBUSY);
        let (info, folder) = (find_program(id)?, pins.join(format!("dispatch-{device}-{id}")));
        let config =
            read_config(&info).filter(|_| info.name() == NAME.as_bytes()).ok_or_else(busy)?;
        let [_, version, count, _] = config[0].to_ne_bytes();
        let member = |position| {
            let info = ProgramInfo::from_pin(pin_path(&folder, position, "prog")).ok()?;
            let [continue_on, priority, flags] =
                [0, 1, 2].map(|i| config[1 + i * MAX_MEMBERS + position]);
            let (program, is_gate) = (info.fd().ok()?, info.name() == SHARED_NAME.as_bytes());
            (flags & DEVICE_BOUND == 0).then(|| Member {
                program,
                id: info.id(),
                is_gate,
                continue_on,
                priority,
                flags,
            })
        };
        let members = (0..count.into()).map(member).collect::<Option<_>>().ok_or_else(busy)?;
        Ok(Some(Self { program: info.fd().map_err(flatten)?, id, folder, version, mode, members }))
    }
}

/// aya takes a program only from a pin.
fn reopen<T>(
    program: BorrowedFd,
    pins: &Path,
    open: impl FnOnce(&Path) -> Result<T, ProgramError>,
) -> io::Result<T> {
    let path =
        pins.join(format!("minimalt-{:016x}", u64::from_ne_bytes(minimalt_sodium::random())));
    syscalls::pin(program, &path)?;
    let opened = open(&path).map_err(flatten);
    fs::remove_file(&path).and(opened)
}

/// The gate as a member of dispatchers.
pub(super) struct SharedGate {
    /// What other programs find pinned, and put in the dispatchers that they build.
    program: ProgramFd,
    id: u32,
    /// What runs instead in our dispatchers, and can send puzzles.
    linked: OwnedFd,
    version: Sharing,
    pins: PathBuf,
    /// The ID of the last dispatcher that was built for each device.
    built: RefCell<BTreeMap<u32, u32>>,
}

impl SharedGate {
    pub fn new(program: BorrowedFd, linked: OwnedFd, version: Sharing) -> io::Result<Self> {
        let pins = pin_folder().ok_or(io::ErrorKind::NotFound)?;
        DirBuilder::new().mode(0o700).recursive(true).create(&pins)?;
        let info = reopen(program, &pins, |path| ProgramInfo::from_pin(path))?;
        let (program, built) = (info.fd().map_err(flatten)?, RefCell::default());
        Ok(Self { program, id: info.id(), linked, version, pins, built })
    }

    fn pin_members(
        &self,
        folder: &Path,
        dispatcher: &ProgramFd,
        members: &[Member],
    ) -> io::Result<()> {
        DirBuilder::new().mode(0o700).create(folder)?;
        for (position, member) in members.iter().enumerate() {
            syscalls::pin(member.program.as_fd(), &pin_path(folder, position, "prog"))?;
            let running =
                if member.id == self.id { self.linked.as_fd() } else { member.program.as_fd() };
            let mut program = reopen(running, &self.pins, |path| Extension::from_pin(path))?;
            // A lone member replaces the whole dispatcher, which saves a call for each packet.
            let function = if members.len() == 1 { NAME.into() } else { format!("prog{position}") };
            let link = program.attach_to_program(dispatcher, &function).map_err(flatten)?;
            let link = FdLink::from(program.take_link(link).map_err(flatten)?);
            link.pin(pin_path(folder, position, "link")).map_err(flatten)?;
        }
        Ok(())
    }

    /// Also rebuilds a dispatcher that another program has built with the gate in it.
    pub fn join(&self, device: u32, mode: AttachMode) -> io::Result<()> {
        self.change(device, Some(mode), |members| {
            if members.iter().all(|member| member.id != self.id) {
                let gate = Member {
                    program: self.program.try_clone()?,
                    id: self.id,
                    is_gate: true,
                    continue_on: CONTINUE_ON,
                    priority: PRIORITY,
                    flags: HAS_FRAGS,
                };
                members.insert(members.partition_point(|member| member.priority <= PRIORITY), gate);
            }
            Ok(())
        })
    }

    /// Call only once this daemon has the device's queues, which proves that any other gate's daemon is gone.
    pub fn remove_dead_gates(&self, device: u32) -> io::Result<()> {
        self.remove(device, |member| member.is_gate && member.id != self.id)
    }

    pub fn leave(&self, device: u32) -> io::Result<()> {
        self.remove(device, |member| member.id == self.id)?;
        // A device that was removed, or cleared with `ip link`, leaves its pins behind.
        for folder in fs::read_dir(&self.pins)?.flatten() {
            let holds_gate = |position| {
                let pinned = ProgramInfo::from_pin(pin_path(&folder.path(), position, "prog"));
                pinned.is_ok_and(|info| info.id() == self.id)
            };
            if folder.file_name().to_string_lossy().starts_with(&format!("dispatch-{device}-"))
                && (0..MAX_MEMBERS).any(holds_gate)
            {
                fs::remove_dir_all(folder.path())?;
            }
        }
        Ok(())
    }

    fn remove(&self, device: u32, is_unwanted: impl Fn(&Member) -> bool) -> io::Result<()> {
        self.change(device, None, |members| {
            members.retain(|member| !is_unwanted(member));
            Ok(())
        })
    }

    /// `edit` either adds members or removes them. With no `mode`, the dispatcher keeps its own.
    fn change(
        &self,
        device: u32,
        mode: Option<AttachMode>,
        edit: impl Fn(&mut Vec<Member>) -> io::Result<()>,
    ) -> io::Result<()> {
        let lock = File::open(&self.pins)?;
        // A tool that has stopped with the lock must not hang the daemon.
        let mut tries = (0..LOCK_TRIES)
            .map(|_| lock.try_lock().inspect_err(|_| std::thread::sleep(LOCK_PAUSE)));
        tries.find_map(Result::ok).ok_or(io::Error::from_raw_os_error(libc::EAGAIN))?;
        let lost_race = |result: &io::Result<()>| {
            result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AlreadyExists)
        };
        let mut results = (0..ATTEMPTS).map(|_| self.try_change(device, mode, &edit));
        results
            .find(|result| !lost_race(result))
            .unwrap_or(Err(io::Error::from_raw_os_error(libc::EBUSY)))
    }

    fn try_change(
        &self,
        device: u32,
        mode: Option<AttachMode>,
        edit: impl Fn(&mut Vec<Member>) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut old = Dispatcher::on(&self.pins, device)?;
        let mut members =
            old.as_mut().map(|old| std::mem::take(&mut old.members)).unwrap_or_default();
        let count = members.len();
        edit(&mut members)?;
        let old_mode = old.as_ref().map(|old| old.mode);
        let is_ours = old.as_ref().map(|old| old.id) == self.built.borrow().get(&device).copied();
        let is_due = members.len() != count || (mode.is_some() && !is_ours);
        let Some(mode) = mode.or(old_mode).filter(|_| is_due) else { return Ok(()) };
        if members.len() > MAX_MEMBERS || old_mode.is_some_and(|old_mode| old_mode != mode) {
            return Err(io::Error::from_raw_os_error(libc::EBUSY));
        }
        let swap = |new| {
            Link::replace_program(device, mode, old.as_ref().map(|old| old.program.as_fd()), new)
        };
        if members.is_empty() {
            swap(None)?;
        } else {
            let version = old.as_ref().map_or(self.version as u8, |old| old.version);
            let (program, id) = load(version, &members)?;
            let folder = self.pins.join(format!("dispatch-{device}-{id}"));
            (self
                .pin_members(&folder, &program, &members)
                .and_then(|()| swap(Some(program.as_fd()))))
            .inspect_err(|_| drop(fs::remove_dir_all(&folder)))?;
            self.built.borrow_mut().insert(device, id);
        }
        old.map_or(Ok(()), |old| fs::remove_dir_all(old.folder))
    }
}
