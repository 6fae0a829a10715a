//! Opens a datapath with the XDP gate, where that is possible.

use crate::attach::Helper;
use crate::carrier::Resolver;
use crate::error::refused;
use crate::supervisor::Supervisor;
use crate::{Attachments, Device, InterfaceReport, Link, Options, Preference, Program, Report};
use arc_swap::ArcSwap;
use minimalt_io::{BoundSockets, Datapath, MAX_WORKERS, SetupError};
use parking_lot::Mutex;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

/// Keeps the gate attached until it is closed or dropped.
#[derive(Default)]
pub struct XdpHandle {
    report: Arc<ArcSwap<Report>>,
    supervisor: Arc<Mutex<Option<Supervisor>>>,
    /// Until its thread starts.
    resolver: Mutex<Option<Resolver>>,
}

/// As many as [`open`] makes.
pub fn worker_count(io: &minimalt_io::Options, options: &Options) -> io::Result<u8> {
    if let Some(workers) = io.workers {
        return Ok(workers);
    }
    if io.knock.is_none() || options.gated().is_empty() {
        return Ok(1);
    }
    let links = Link::all()?;
    let devices =
        options.gated().iter().flat_map(|name| Device::under(&links, name, options.attach));
    let queues = devices.flatten().map(|device| device.driver.receive_queues).fold(1, u32::max);
    let cpus = std::thread::available_parallelism().map_or(1, usize::from) as u32;
    Ok(queues.min(cpus).min(MAX_WORKERS.into()) as u8)
}

fn load_gate(
    io: &minimalt_io::Options,
    options: &Options,
) -> Result<(Arc<Program>, Helper), SetupError> {
    let mut program = Program::load(io.max_ids, io.max_token_tunnels)
        .map_err(|error| refused("load the gate", &error))?;
    let shared = program.load_shared(options.sharing);
    let gate = program.descriptor()?;
    let helper = Helper::start(options.gated(), gate.as_fd(), shared.as_ref(), options.sharing)
        .map_err(|error| refused("start the helper process", &error))?;
    Ok((Arc::new(program), helper))
}

/// Binds UDP as [`Datapath::bind`] does, and attaches the gate. Unless XDP is demanded, an interface
/// that cannot have it is served by UDP, and [`XdpHandle::report`] says why.
///
/// It starts [the helper process](crate#the-helper-process), but no thread.
pub fn open(
    io: &minimalt_io::Options,
    options: &Options,
) -> Result<(Datapath, XdpHandle), SetupError> {
    let workers = worker_count(io, options)?;
    let (datapath, handle) = prepare(BoundSockets::bind(io.listen, workers)?, io, options)?;
    handle.with_supervisor(Supervisor::attach_all).transpose()?;
    Ok((datapath, handle))
}

/// As [`open`], but it attaches nothing. That is left to [`XdpHandle::adopt`].
pub fn prepare(
    sockets: BoundSockets,
    io: &minimalt_io::Options,
    options: &Options,
) -> Result<(Datapath, XdpHandle), SetupError> {
    let handle = XdpHandle::default();
    let gate = match (!options.gated().is_empty()).then(|| load_gate(io, options)) {
        Some(Err(error)) if options.preference != Preference::Xdp => {
            let by_udp = |name: &String| InterfaceReport::by_udp(name, error.clone());
            let interfaces = options.gated().iter().map(by_udp).collect();
            handle.report.store(Arc::new(Report { interfaces, ..Report::default() }));
            None
        }
        loaded => loaded.transpose()?,
    };
    let Some(gate) = gate else { return Ok((Datapath::new(sockets, io, None)?, handle)) };
    let datapath = Datapath::new(sockets, io, Some(gate.0.clone()))?;
    let (resolver, next_hops) = Resolver::new()?;
    let supervisor = Supervisor::new(options, &datapath, gate, next_hops, handle.report.clone())?;
    *handle.supervisor.lock() = Some(supervisor);
    *handle.resolver.lock() = Some(resolver);
    Ok((datapath, handle))
}

impl XdpHandle {
    /// Starts the threads that look up next hops and follow changes of interfaces and addresses, so
    /// the caller has nothing to tell the gate when the network changes. They need no privilege.
    pub fn supervise(&self) -> io::Result<()> {
        let resolver = self.resolver.lock().take();
        if let Some(resolver) = resolver {
            let thread = |name: &str| std::thread::Builder::new().name(name.into());
            let (supervisor, watcher) = (self.supervisor.clone(), Supervisor::watcher()?);
            thread("next-hops").spawn(move || resolver.run())?;
            thread("interfaces").spawn(move || Supervisor::run(&supervisor, &watcher))?;
        }
        Ok(())
    }

    fn with_supervisor<T>(&self, act: impl FnOnce(&mut Supervisor) -> T) -> Option<T> {
        self.supervisor.lock().as_mut().map(act)
    }

    /// Whether the gate is loaded, attached or not.
    pub fn has_gate(&self) -> bool {
        self.with_supervisor(|_| ()).is_some()
    }

    /// Closes the AF_XDP sockets, so that a successor can bind the queues. Until [`Self::resume`],
    /// what the gate admits goes to the UDP socket. It blocks.
    pub fn suspend(&self) -> io::Result<Attachments> {
        self.with_supervisor(Supervisor::suspend).transpose().map(Option::unwrap_or_default)
    }

    /// It blocks.
    pub fn resume(&self) {
        self.with_supervisor(Supervisor::resume);
    }

    /// Takes the place of a predecessor's gate, and attaches where that had none. Call it once the
    /// workers run, and before [`Self::supervise`]. It blocks.
    pub fn adopt(&self, attachments: Attachments) -> io::Result<()> {
        let adopt = |supervisor: &mut Supervisor| {
            supervisor.refresh_addresses().and_then(|()| supervisor.adopt(attachments))
        };
        self.with_supervisor(adopt).unwrap_or(Ok(()))
    }

    pub fn report(&self) -> Arc<Report> {
        self.report.load_full()
    }

    /// Detaches the gate, and ends the helper process.
    pub fn close(&self) {
        drop(self.supervisor.lock().take());
    }
}

impl Drop for XdpHandle {
    fn drop(&mut self) {
        self.close();
    }
}
