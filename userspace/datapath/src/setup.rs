//! Opens the datapath: native XDP, else generic, else UDP alone, with the reason for each step down.

use crate::interface::{self, Interface};
use crate::maps::{Secrets, Settings};
use crate::port::{Outbox, Port, SendMode};
use crate::program::{AttachMode, Program};
use crate::steering::Steering;
use crate::udp::{Udp, bind_socket};
use minimalt_proto::Time;
use minimalt_proto::wire::header::KnockKey;
use mio::{Poll, Waker};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

pub const MAX_WORKERS: u8 = 64;
/// Shared among the queues, within the bounds for one.
const RECEIVE_FRAMES: u32 = 16_384;
const HANDOFF_PARCELS: usize = 4096;
/// The kernel frees a dead process's sockets and links a little after it has gone.
const BUSY_RETRIES: u32 = 200;
const BUSY_PAUSE: Duration = Duration::from_millis(10);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Preference {
    Auto,
    Xdp,
    Udp,
}

pub struct Options {
    pub listen: SocketAddr,
    pub interface: Option<String>,
    pub preference: Preference,
    /// `None` tries native, then generic.
    pub attach: Option<AttachMode>,
    /// `None` takes the faster for the socket's mode.
    pub send: Option<SendMode>,
    pub zero_copy: bool,
    /// `None` takes one for each queue, up to the number of CPUs, or one for a client.
    pub workers: Option<u8>,
    /// `None` for a host that only connects.
    pub knock: Option<KnockKey>,
    pub first_packets_per_worker: u32,
    pub max_ids: u32,
    /// Tunnels that may use one-time IDs. With none, the gates take no tokens.
    pub max_slots: u32,
}

#[derive(Debug, thiserror::Error)]
#[error("{problem}\n  fix: {fix}")]
pub struct SetupError {
    pub problem: String,
    pub fix: String,
}

impl SetupError {
    fn new(problem: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { problem: problem.into(), fix: fix.into() }
    }
}

impl From<io::Error> for SetupError {
    fn from(error: io::Error) -> Self {
        Self::new(
            format!("cannot set up the datapath: {error}"),
            "check the limits on memory and open files",
        )
    }
}

#[derive(Debug, Clone)]
pub struct XdpInfo {
    pub interface: String,
    pub index: u32,
    pub mode: AttachMode,
    pub queues: u32,
    pub zero_copy: bool,
    pub send: SendMode,
}

pub struct Datapath {
    pub steering: Arc<Steering>,
    pub address: SocketAddr,
    /// No earlier daemon can have had the port since then.
    pub bound_at: Time,
    pub xdp: Option<XdpInfo>,
    /// Why this is less than native XDP, if an interface was given.
    pub fallback_reason: Option<String>,
    /// For each worker, with the epoll set that its sockets are in and the way to wake it.
    pub ports: Vec<(Port, Poll, Arc<Waker>)>,
}

fn retry_while_busy<T>(mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    for _ in 0..BUSY_RETRIES {
        match attempt() {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                std::thread::sleep(BUSY_PAUSE)
            }
            result => return result,
        }
    }
    attempt()
}

impl Datapath {
    pub fn open(options: &Options) -> Result<Self, SetupError> {
        let name = options.interface.as_deref().filter(|_| options.preference != Preference::Udp);
        let interface = name.map(Interface::find).transpose()?.flatten();
        let cpus = std::thread::available_parallelism().map_or(1, usize::from) as u32;
        let queues =
            interface.as_ref().filter(|_| options.knock.is_some()).map_or(1, |found| found.queues);
        let workers = options.workers.unwrap_or(queues.min(cpus).min(MAX_WORKERS.into()) as u8);

        let rate = options.first_packets_per_worker.saturating_mul(workers.into());
        let settings = Settings {
            one_time_ids: options.max_slots > 0,
            ..Settings::new(options.knock.is_some(), workers, rate)
        };
        let xdp_secrets = Secrets::random(options.knock.unwrap_or(KnockKey([0; 16])));
        let own_secrets =
            Secrets { puzzle: [(); 2].map(|()| minimalt_sodium::random()), ..xdp_secrets };
        let steering = Arc::new(Steering::new(settings, xdp_secrets, own_secrets));
        let mut ports = bind_ports(options.listen, workers, &steering)?;
        let address = ports[0].address();
        steering.configure(|settings| settings.port = address.port())?;

        let mut datapath = Self {
            steering,
            address,
            bound_at: crate::now(),
            xdp: None,
            fallback_reason: None,
            ports: Vec::new(),
        };
        if let Some(name) = name
            && let Err(error) = datapath.attach(options, name, interface, &mut ports)
        {
            datapath.steering.set_program(None)?;
            if options.preference == Preference::Xdp {
                return Err(error);
            }
            (datapath.xdp, datapath.fallback_reason) =
                (None, Some(format!("{} (fix: {})", error.problem, error.fix)));
        }
        datapath.ports = connect_workers(ports)?;
        Ok(datapath)
    }

    fn attach(
        &mut self,
        options: &Options,
        name: &str,
        interface: Option<Interface>,
        ports: &mut [Port],
    ) -> Result<(), SetupError> {
        let missing = || {
            SetupError::new(
                format!("there is no interface {name:?}"),
                "see `ip link`, and correct `interface`",
            )
        };
        let Interface { index, is_ethernet, queues } = interface.ok_or_else(missing)?;
        if !is_ethernet {
            return Err(SetupError::new(
                format!("{name} is not an Ethernet link"),
                "set datapath = \"udp\"",
            ));
        }
        let mut program = Program::load_with_slots(options.max_ids, options.max_slots, queues)
            .map_err(|error| explain("load the gate", &error))?;
        let mut attach = |mode| {
            let action = format!(
                "attach to {name} in {} mode",
                if mode == AttachMode::Native { "native" } else { "generic" }
            );
            retry_while_busy(|| program.attach(index, mode))
                .map(|()| mode)
                .map_err(|error| explain(&action, &error))
        };
        let mode = match attach(options.attach.unwrap_or(AttachMode::Native)) {
            Err(native) if options.attach.is_none() => {
                self.fallback_reason = Some(format!("{} (fix: {})", native.problem, native.fix));
                attach(AttachMode::Generic).map_err(|_| native)?
            }
            result => result?,
        };

        let frames = (RECEIVE_FRAMES / queues.next_power_of_two()).clamp(512, 4096);
        let mut sockets = Vec::new();
        for queue in 0..queues {
            let socket =
                retry_while_busy(|| program.bind_socket(index, queue, frames, options.zero_copy))
                    .map_err(|error| {
                    explain(&format!("bind AF_XDP to queue {queue} of {name}"), &error)
                })?;
            sockets.push(socket);
        }
        // Until now the gate has had no address to guard, and has passed everything.
        self.steering.set_program(Some(program))?;
        // In copy mode GSO measures faster for a batch, and AF_XDP for a packet or two.
        let send = options.send.unwrap_or(match mode {
            _ if options.zero_copy => SendMode::Xdp,
            // With more, the two ways could take different queues, and reorder a tunnel.
            AttachMode::Native if queues == 1 => SendMode::Mixed,
            _ => SendMode::Udp,
        });
        self.xdp = Some(XdpInfo {
            interface: name.into(),
            index,
            mode,
            queues,
            zero_copy: options.zero_copy,
            send,
        });
        self.refresh_addresses()?;
        for (queue, socket) in sockets.into_iter().enumerate() {
            ports[queue % ports.len()].sockets.push(socket);
        }
        for port in ports {
            (port.interface, port.send_mode, port.merging) =
                (index, send, mode == AttachMode::Native);
        }
        Ok(())
    }

    /// Call when the host's addresses change.
    pub fn refresh_addresses(&self) -> io::Result<()> {
        let Some(xdp) = &self.xdp else { return Ok(()) };
        let addresses = interface::addresses(&xdp.interface, self.address.ip())?;
        self.steering.configure(|settings| settings.addresses = addresses)
    }
}

fn explain(action: &str, error: &io::Error) -> SetupError {
    let fix = match (error.kind(), error.raw_os_error()) {
        (io::ErrorKind::PermissionDenied, _) => {
            "run as root, or with CAP_BPF, CAP_NET_ADMIN, CAP_NET_RAW, CAP_PERFMON and CAP_IPC_LOCK"
        }
        (io::ErrorKind::ResourceBusy | io::ErrorKind::AlreadyExists, _) => {
            "another XDP program or socket has the interface, as `ip link show` tells; stop it"
        }
        (_, Some(libc::ENOBUFS | libc::ENOMEM)) => "raise the memlock limit, or grant CAP_IPC_LOCK",
        (_, Some(libc::EOPNOTSUPP)) => "the driver does not support this mode; choose another",
        (_, Some(libc::EINVAL | libc::ERANGE | libc::ENOSPC)) => {
            "the driver may want an MTU under 3,500, or spare queues (ethtool -L)"
        }
        _ => "use a newer kernel",
    };
    SetupError::new(
        format!("cannot {action}: {error}"),
        format!("{fix}, or set datapath = \"udp\""),
    )
}

fn bind_ports(
    listen: SocketAddr,
    workers: u8,
    steering: &Arc<Steering>,
) -> Result<Vec<Port>, SetupError> {
    let cannot_bind = |error: io::Error| {
        let fix = match error.kind() {
            io::ErrorKind::AddrInUse => "stop what has the port, or change `listen`",
            io::ErrorKind::PermissionDenied => {
                "use a port above 1023, or grant CAP_NET_BIND_SERVICE"
            }
            _ => "set `listen` to an address of this host",
        };
        SetupError::new(format!("cannot listen on {listen}: {error}"), fix)
    };
    // Binding it alone first proves that no other daemon has the port.
    let alone = Udp::new(bind_socket(listen, false).map_err(cannot_bind)?)?;
    if workers == 1 {
        return Ok(vec![Port::new(0, steering.clone(), alone)]);
    }
    let address = alone.address();
    drop(alone);
    let bind = |worker| {
        Ok(Port::new(
            worker,
            steering.clone(),
            Udp::new(bind_socket(address, true).map_err(cannot_bind)?)?,
        ))
    };
    (0..workers).map(bind).collect()
}

/// Gives every ordered pair of workers a ring of its own.
fn connect_workers(mut ports: Vec<Port>) -> io::Result<Vec<(Port, Poll, Arc<Waker>)>> {
    let mut loops = Vec::new();
    for port in &ports {
        let poll = Poll::new()?;
        port.register_udp(poll.registry())?;
        port.register_xdp(poll.registry())?;
        let waker = Arc::new(Waker::new(poll.registry(), Port::WAKER_TOKEN)?);
        loops.push((poll, waker));
    }
    let capacity = (HANDOFF_PARCELS / ports.len()).max(128);
    for from in 0..ports.len() {
        for (to, (_, waker)) in loops.iter().enumerate() {
            let outbox = (from != to).then(|| {
                let (ring, inbox) = rtrb::RingBuffer::new(capacity);
                ports[to].inboxes.push(inbox);
                Outbox { ring, waker: waker.clone(), unannounced: false }
            });
            ports[from].outboxes.push(outbox);
        }
    }
    Ok(ports.into_iter().zip(loops).map(|(port, (poll, waker))| (port, poll, waker)).collect())
}
