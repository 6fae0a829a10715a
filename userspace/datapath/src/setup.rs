//! Opens the datapath: the kernel's sockets always, and the XDP gate where it can be had.

use crate::attach::Helper;
use crate::maps::{Secrets, Settings};
use crate::nic::{self, Device, Link, LinkWatch};
use crate::port::{Outlet, Port};
use crate::supervisor::{self, Report, Served, Supervisor};
use crate::udp::{Udp, bind_socket};
use crate::{Options, Preference, Program, SetupError, Steering};
use arc_swap::ArcSwap;
use minimalt_proto::Time;
use minimalt_proto::wire::header::KnockKey;
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, PoisonError};

pub const MAX_WORKERS: u8 = 64;

pub struct Datapath {
    pub steering: Arc<Steering>,
    pub address: SocketAddr,
    /// No earlier daemon can have had the port since then.
    pub bound_at: Time,
    /// One for each worker.
    pub ports: Vec<Outlet>,
    interfaces: Vec<String>,
    report: Arc<ArcSwap<Report>>,
    supervisor: Arc<Mutex<Option<Supervisor>>>,
}

fn default_workers(options: &Options) -> io::Result<u8> {
    if options.knock.is_none() || options.gated().is_empty() {
        return Ok(1);
    }
    let links = Link::all()?;
    let devices =
        options.gated().iter().flat_map(|name| Device::under(&links, name, options.attach));
    let queues = devices.flatten().map(|device| device.driver.receive_queues).fold(1, u32::max);
    let cpus = std::thread::available_parallelism().map_or(1, usize::from) as u32;
    Ok(queues.min(cpus).min(MAX_WORKERS.into()) as u8)
}

fn load_gate(options: &Options) -> Result<(Program, Helper), SetupError> {
    let mut program = Program::load(options.max_ids, options.max_slots)
        .map_err(|error| SetupError::refused("load the gate", &error))?;
    let shared = program.load_shared(options.sharing);
    let gate = program.descriptor()?;
    let helper = Helper::start(options.gated(), gate.as_fd(), shared.as_ref(), options.sharing)
        .map_err(|error| SetupError::refused("start the helper process", &error))?;
    Ok((program, helper))
}

impl Datapath {
    /// The program must answer [`crate::HELPER_COMMAND`].
    pub fn open(options: &Options) -> Result<Self, SetupError> {
        let workers = options.workers.map_or_else(|| default_workers(options), Ok)?;
        let sockets = bind_sockets(options.listen, workers)?;
        let (address, bound_at) = (sockets[0].address(), crate::now());
        let (interfaces, report) = (options.gated().to_vec(), Arc::<ArcSwap<Report>>::default());
        let (program, helper) = match (!interfaces.is_empty()).then(|| load_gate(options)) {
            Some(Err(error)) if options.preference == Preference::Xdp => return Err(error),
            Some(Err(error)) => {
                let served = interfaces.iter().map(|name| Served::by_udp(name, error.clone()));
                report.store(Arc::new(Report { served: served.collect(), ..Report::default() }));
                (None, None)
            }
            loaded => loaded.transpose()?.unzip(),
        };

        let rate = options.first_packets_per_worker.saturating_mul(workers.into());
        let settings = Settings {
            port: address.port(),
            one_time_ids: options.max_slots > 0,
            ..Settings::new(options.knock.is_some(), workers, rate)
        };
        let secrets = Secrets::random(options.knock.unwrap_or(KnockKey([0; 16])));
        let steering = Arc::new(Steering::new(settings, secrets, program)?);
        let (ports, orders) = Port::connect_all(sockets, &steering)?;
        let supervise = |helper| {
            Supervisor::new(options.clone(), steering.clone(), helper, orders, report.clone())
        };
        let supervisor = helper.map(supervise).transpose()?;
        if options.preference == Preference::Xdp
            && let Some(error) = supervisor.as_ref().and_then(Supervisor::unmet_demand)
        {
            return Err(error);
        }
        let supervisor = Arc::new(Mutex::new(supervisor));
        let datapath = Self { steering, address, bound_at, ports, interfaces, report, supervisor };
        // Until now the gate has had no address to guard, and has passed everything.
        datapath.refresh_addresses()?;
        Ok(datapath)
    }

    /// Starts the thread that follows changes of the interfaces. It needs no privilege.
    pub fn supervise(&self) -> io::Result<()> {
        if !self.interfaces.is_empty() {
            let (supervisor, watch) = (self.supervisor.clone(), LinkWatch::new(supervisor::POLL)?);
            let thread = std::thread::Builder::new().name("interfaces".into());
            thread.spawn(move || Supervisor::run(&supervisor, &watch))?;
        }
        Ok(())
    }

    pub fn report(&self) -> Arc<Report> {
        self.report.load_full()
    }

    /// Call when the host's addresses change.
    pub fn refresh_addresses(&self) -> io::Result<()> {
        if self.interfaces.is_empty() {
            return Ok(());
        }
        let addresses = nic::addresses(&self.interfaces, self.address.ip())?;
        self.steering.configure(|settings| settings.addresses = addresses)
    }

    /// Detaches the gate, and ends the helper process.
    pub fn close(&self) {
        drop(self.supervisor.lock().unwrap_or_else(PoisonError::into_inner).take());
    }
}

fn bind_sockets(listen: SocketAddr, workers: u8) -> Result<Vec<Udp>, SetupError> {
    let cannot_bind = |error: io::Error| SetupError::cannot_listen(listen, &error);
    // Binding it alone first proves that no other daemon has the port.
    let alone = Udp::new(bind_socket(listen, false).map_err(cannot_bind)?)?;
    if workers == 1 {
        return Ok(vec![alone]);
    }
    let address = alone.address();
    drop(alone);
    (0..workers).map(|_| Ok(Udp::new(bind_socket(address, true).map_err(cannot_bind)?)?)).collect()
}
