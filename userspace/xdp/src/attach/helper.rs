//! The helper process, and the daemon's end of the socket to it.
//!
//! The helper holds no key and reads no packet. It attaches only the programs that it is given at its
//! start, and only to the devices of the interfaces named in its arguments.

use super::dispatcher::SharedGate;
use crate::nic::{Device, Link};
use crate::xsk::Socket;
use crate::{AttachMode, Sharing, syscalls};
use aya::programs::ProgramFd;
use minimalt_io::SetupError;
use minimalt_io::descriptors;
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use std::collections::BTreeSet;
use std::io;
use std::num::NonZeroU32;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

/// The program must answer this argument with [`serve_helper`], on the arguments after it.
pub const HELPER_COMMAND: &str = "xdp-helper";
const MAX_REPLY: usize = 1024;

/// The first byte of a request. A device's index follows it.
#[derive(Clone, Copy)]
enum Request {
    AttachNative,
    AttachGeneric,
    Leave,
    RemoveDeadGates,
    OpenSocket,
}

/// How the gate is attached to a device.
pub(crate) enum Attached {
    /// Never pinned, so the gate goes when this process does.
    Link(OwnedFd),
    /// The helper takes the gate out when this process goes.
    Dispatcher,
    /// The device runs the program of the link above it.
    Inherited,
}

pub(crate) struct Helper {
    socket: socket2::Socket,
    process: Child,
    /// Why the gate cannot be in a dispatcher.
    pub cannot_share: Option<SetupError>,
}

impl Helper {
    pub fn start(
        interfaces: &[String],
        gate: BorrowedFd,
        shared_gate: Result<&[ProgramFd; 2], &SetupError>,
        sharing: Sharing,
    ) -> io::Result<Self> {
        let (socket, theirs) =
            socket2::Socket::pair(socket2::Domain::UNIX, socket2::Type::SEQPACKET, None)?;
        let programs = Vec::from_iter(
            [gate].into_iter().chain(shared_gate.into_iter().flatten().map(AsFd::as_fd)),
        );
        descriptors::send(socket.as_fd(), &[sharing as u8], &programs)?;
        let process = Command::new("/proc/self/exe")
            .arg0("minimalt")
            .args([HELPER_COMMAND, "--"])
            .args(interfaces)
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .spawn()?;
        Ok(Self { socket, process, cannot_share: shared_gate.err().cloned() })
    }

    fn ask(&self, request: Request, device: u32) -> io::Result<Option<OwnedFd>> {
        let gone = || io::Error::new(io::ErrorKind::BrokenPipe, "the helper process has gone");
        let message = [&[request as u8][..], &device.to_ne_bytes()].concat();
        let mut reply = [0; MAX_REPLY];
        let (len, mut received) = descriptors::send(self.socket.as_fd(), &message, &[])
            .and_then(|_| descriptors::receive(self.socket.as_fd(), &mut reply))
            .map_err(
                |error| if error.raw_os_error() == Some(libc::EMFILE) { error } else { gone() },
            )?;
        let (code, text) = reply[..len].split_first_chunk().ok_or_else(gone)?;
        match i32::from_ne_bytes(*code) {
            0 => Ok(received.pop()),
            code @ 1.. => Err(io::Error::from_raw_os_error(code)),
            _ => Err(io::Error::other(String::from_utf8_lossy(text))),
        }
    }

    /// Does nothing if the device has a dispatcher that the helper built.
    pub fn attach(&self, device: u32, mode: AttachMode) -> io::Result<Attached> {
        let request = match mode {
            AttachMode::Native => Request::AttachNative,
            AttachMode::Generic => Request::AttachGeneric,
        };
        Ok(self.ask(request, device)?.map_or(Attached::Dispatcher, Attached::Link))
    }

    pub fn has_gone(&mut self) -> bool {
        self.process.try_wait().is_ok_and(|status| status.is_some())
    }

    pub fn leave(&self, device: u32) -> io::Result<()> {
        self.ask(Request::Leave, device).map(drop)
    }

    pub fn remove_dead_gates(&self, device: u32) -> io::Result<()> {
        self.ask(Request::RemoveDeadGates, device).map(drop)
    }

    pub fn open_socket(&self, device: u32) -> io::Result<OwnedFd> {
        self.ask(Request::OpenSocket, device)?.ok_or_else(|| io::Error::other("no descriptor came"))
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        let _ = self.socket.shutdown(std::net::Shutdown::Both);
        let _ = self.process.wait();
    }
}

struct Server<'a> {
    interfaces: &'a [String],
    gate: OwnedFd,
    shared_gate: Option<SharedGate>,
    joined: BTreeSet<u32>,
}

impl Server<'_> {
    fn check_allowed(&self, device: u32) -> io::Result<()> {
        let links = Link::all()?;
        let under = |name: &String| {
            [None, Some(AttachMode::Generic)].map(|mode| Device::under(&links, name, mode))
        };
        let mut allowed = self.interfaces.iter().flat_map(under).flatten().flatten();
        match allowed.any(|allowed| allowed.link.index == device) {
            true => Ok(()),
            false => Err(io::Error::from_raw_os_error(libc::ENODEV)),
        }
    }

    fn attach(&mut self, device: u32, mode: AttachMode) -> io::Result<Option<OwnedFd>> {
        self.check_allowed(device)?;
        let alone = || syscalls::link(self.gate.as_fd(), device, mode).map(Some);
        match self.shared_gate.as_ref().map(|gate| gate.join(device, mode)) {
            Some(Ok(())) => {
                self.joined.insert(device);
                Ok(None)
            }
            Some(Err(error)) => alone().map_err(|_| error),
            None => alone(),
        }
    }

    fn open_socket(&self, device: u32) -> io::Result<OwnedFd> {
        self.check_allowed(device)?;
        let socket = Socket::unbound()?;
        // Only CAP_NET_RAW can undo this, so the daemon can bind it to no other device.
        socket2::SockRef::from(&socket).bind_device_by_index_v4(NonZeroU32::new(device))?;
        Ok(socket)
    }

    fn answer(&mut self, request: u8, device: u32) -> io::Result<Option<OwnedFd>> {
        use Request::{AttachGeneric, AttachNative, Leave, OpenSocket, RemoveDeadGates};
        let requests = [AttachNative, AttachGeneric, Leave, RemoveDeadGates, OpenSocket];
        let member = self.shared_gate.as_ref().filter(|_| self.joined.contains(&device));
        match (requests.get(usize::from(request)), member) {
            (Some(AttachNative), _) => self.attach(device, AttachMode::Native),
            (Some(AttachGeneric), _) => self.attach(device, AttachMode::Generic),
            (Some(OpenSocket), _) => self.open_socket(device).map(Some),
            (Some(RemoveDeadGates), Some(gate)) => gate.remove_dead_gates(device).map(|()| None),
            (Some(Leave), Some(gate)) => {
                self.joined.remove(&device);
                gate.leave(device).map(|()| None)
            }
            _ => Err(io::Error::from_raw_os_error(libc::EINVAL)),
        }
    }
}

/// The helper process's `main`. It answers its parent on standard input until that exits, and then
/// leaves every dispatcher.
///
/// `drop_privileges` may drop all but CAP_BPF, CAP_NET_ADMIN and CAP_NET_RAW. If its argument is
/// true the gate will be in dispatchers, which needs CAP_DAC_OVERRIDE, CAP_PERFMON and CAP_SYS_ADMIN too.
pub fn serve_helper(
    interfaces: &[String],
    drop_privileges: impl FnOnce(bool) -> io::Result<()>,
) -> io::Result<()> {
    prctl::set_name(c"minimalt-helper")?;
    prctl::set_dumpable(false)?;
    // A signal to the whole group is for the parent. The helper must outlive it, to detach the gate.
    SigSet::from_iter([Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM])
        .thread_block()?;
    let (stdin, mut message) = (io::stdin(), [0; 5]);
    let mut programs = descriptors::receive(stdin.as_fd(), &mut message)?.1.into_iter();
    let gate = programs.next().ok_or_else(|| io::Error::other("only the daemon can start this"))?;
    let version =
        if message[0] == Sharing::Version3 as u8 { Sharing::Version3 } else { Sharing::Version2 };
    let shared_gate = programs
        .next()
        .zip(programs.next())
        .and_then(|(pinned, linked)| SharedGate::new(pinned.as_fd(), linked, version).ok());
    drop_privileges(shared_gate.is_some())?;

    let mut server = Server { interfaces, gate, shared_gate, joined: BTreeSet::new() };
    while let Ok((5, _)) = descriptors::receive(stdin.as_fd(), &mut message) {
        let [request, device @ ..] = message;
        let (code, text, descriptor) = match server.answer(request, u32::from_ne_bytes(device)) {
            Ok(descriptor) => (0, String::new(), descriptor),
            Err(error) => (error.raw_os_error().unwrap_or(-1), error.to_string(), None),
        };
        let reply = [&code.to_ne_bytes(), text.as_bytes()].concat();
        let attached = Vec::from_iter(descriptor.as_ref().map(AsFd::as_fd));
        // If the daemon has gone, the next read tells.
        let _ = descriptors::send(stdin.as_fd(), &reply, &attached);
    }
    let leave = |device: &u32| server.shared_gate.iter().try_for_each(|gate| gate.leave(*device));
    server.joined.iter().map(leave).fold(Ok(()), Result::and)
}
