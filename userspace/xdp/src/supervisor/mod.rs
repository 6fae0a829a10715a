//! Keeps the gate and its sockets on the configured interfaces, while links come, go and change.

mod attachment;
mod failure;
mod handover;
mod loss_detector;
mod report;
mod sockets;

pub use handover::Attachments;
pub use report::{DeviceName, InterfaceReport, Losses, Report, XdpInfo};

use crate::attach::Helper;
use crate::carrier::NextHopCache;
use crate::nic::{self, Device, Link};
use crate::{Options, Preference, Program};
use arc_swap::ArcSwap;
use attachment::Attachment;
use failure::{Failure, Retry};
use minimalt_io::bindings::MAX_DEVICES;
use minimalt_io::{Datapath, NetworkWatcher, PortHandle, SetupError, Steering};
use minimalt_proto::limits::MAX_JUMBO_PACKET;
use nix::poll::{PollFd, PollFlags, poll};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Changes of queues and offloads cause no notification.
const POLL_MS: u16 = 500;
const LOSS_CHECK_INTERVAL: Duration = Duration::from_millis(400);
/// The kernel frees closed sockets, and a dead process's links, a little later.
const BUSY_TIMEOUT: Duration = Duration::from_secs(2);
const BUSY_PAUSE: Duration = Duration::from_millis(10);

fn retry_while_busy<T>(mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let deadline = Instant::now() + BUSY_TIMEOUT;
    loop {
        match attempt() {
            Err(error)
                if error.kind() == io::ErrorKind::ResourceBusy && Instant::now() < deadline =>
            {
                std::thread::sleep(BUSY_PAUSE);
            }
            result => return result,
        }
    }
}

/// What every attachment works with.
struct Context {
    options: Options,
    bound: IpAddr,
    steering: Arc<Steering>,
    program: Arc<Program>,
    helper: Helper,
    next_hops: Arc<NextHopCache>,
    workers: Vec<PortHandle>,
    helper_has_gone: bool,
    workers_are_running: bool,
    possible_cpus: u32,
    /// Those of sockets that have been closed.
    past_losses: Losses,
    /// A predecessor's, by the device's index, while they are being adopted.
    inherited: BTreeMap<u32, handover::SavedAttachment>,
}

pub(crate) struct Supervisor {
    cx: Context,
    links: Vec<Link>,
    /// Both by the device's index.
    attached: BTreeMap<u32, Attachment>,
    failed: BTreeMap<u32, Failure>,
    losses_checked_at: Instant,
    report: Arc<ArcSwap<Report>>,
    is_suspended: bool,
}

fn is_down(name: &str) -> SetupError {
    SetupError::new(format!("{name} is down"), format!("run `ip link set {name} up`"))
}

impl Supervisor {
    /// It touches no device.
    pub fn new(
        options: &Options,
        datapath: &Datapath,
        (program, helper): (Arc<Program>, Helper),
        next_hops: Arc<NextHopCache>,
        report: Arc<ArcSwap<Report>>,
    ) -> Result<Self, SetupError> {
        let cx = Context {
            options: options.clone(),
            bound: datapath.address.ip(),
            steering: datapath.steering.clone(),
            program,
            helper,
            next_hops,
            workers: datapath.workers.iter().map(|worker| worker.port.handle()).collect(),
            helper_has_gone: false,
            workers_are_running: false,
            possible_cpus: aya::util::nr_cpus().map_err(|(_, error)| error)? as u32,
            past_losses: Losses::default(),
            inherited: BTreeMap::new(),
        };
        let (links, attached, failed) = Default::default();
        let losses_checked_at = Instant::now();
        Ok(Self { cx, links, attached, failed, losses_checked_at, report, is_suspended: false })
    }

    /// Attaches the gate to every device that it can.
    pub fn attach_all(&mut self) -> Result<(), SetupError> {
        self.reconcile(true)?;
        if self.cx.options.preference == Preference::Xdp
            && let Some(error) = self.first_fallback()
        {
            return Err(error);
        }
        // Until now the gate has had no address, and has passed everything.
        Ok(self.refresh_addresses()?)
    }

    pub fn refresh_addresses(&self) -> io::Result<()> {
        let addresses = nic::addresses(&self.cx.options.interfaces, self.cx.bound)?;
        self.cx.steering.configure(|settings| settings.addresses = addresses)
    }

    /// Why an interface that is up lacks XDP, or lacks zero-copy where that is demanded.
    fn first_fallback(&self) -> Option<SetupError> {
        let reports = &self.report.load().interfaces;
        let lacks_gate = |one: &&InterfaceReport| {
            let name = one.device.as_ref().map_or("", |device| &device.name);
            one.fallback != Some(is_down(name))
                && reports
                    .iter()
                    .all(|other| other.interface != one.interface || other.xdp.is_none())
        };
        let refused = || self.attached.values().find_map(|one| one.refused_zero_copy(&self.cx));
        reports.iter().find(lacks_gate).and_then(|one| one.fallback.clone()).or_else(refused)
    }

    pub fn watcher() -> io::Result<NetworkWatcher> {
        use libc::{RTNLGRP_IPV4_IFADDR, RTNLGRP_IPV6_IFADDR, RTNLGRP_LINK};
        NetworkWatcher::with_groups(&[RTNLGRP_LINK, RTNLGRP_IPV4_IFADDR, RTNLGRP_IPV6_IFADDR])
    }

    /// Runs until the supervisor is taken out of `shared`.
    pub fn run(shared: &Mutex<Option<Self>>, watcher: &NetworkWatcher) {
        let (mut has_changed, mut has_failed) = (true, false);
        loop {
            let mut guard = shared.lock();
            let Some(supervisor) = &mut *guard else { return };
            supervisor.cx.workers_are_running = true;
            let before = supervisor.report.load_full();
            // Either fails only for lack of descriptors or memory, and is then tried again.
            let refreshed = if has_changed { supervisor.refresh_addresses() } else { Ok(()) };
            if let (Err(error), false) = (&refreshed, has_failed) {
                tracing::warn!(
                    "cannot tell the gate of new addresses, and will try again: {error}"
                );
            }
            has_failed = refreshed.and(supervisor.reconcile(has_changed)).is_err();
            log_changes(&before, &supervisor.report.load());
            drop(guard);
            let _ = poll(&mut [PollFd::new(watcher.as_fd(), PollFlags::POLLIN)], POLL_MS);
            has_changed = watcher.take_changed() || has_failed;
        }
    }

    fn reconcile(&mut self, links_changed: bool) -> io::Result<()> {
        if links_changed {
            self.links = Link::all()?;
        }
        if self.is_suspended {
            return Ok(());
        }
        let Options { interfaces, attach, .. } = &self.cx.options;
        let under = |name: &String| (name.clone(), Device::under(&self.links, name, *attach));
        let interfaces: Vec<_> = interfaces.iter().map(under).collect();
        let mut errors = interfaces.iter().filter_map(|(_, devices)| devices.as_ref().err());
        if let Some(unknown) = errors.find(|error| error.is_transient) {
            return Err(io::Error::other(unknown.problem.clone()));
        }
        // A link that is down is left alone, so that its queues can be reduced and its MTU changed.
        let mut wanted = BTreeMap::new();
        for device in interfaces.iter().flat_map(|(_, devices)| devices).flatten() {
            if device.link.is_up {
                wanted.entry(device.link.index).or_insert(device);
            }
        }
        self.failed.retain(|index, _| wanted.contains_key(index));
        for (_, gone) in self.attached.extract_if(.., |index, _| !wanted.contains_key(index)) {
            gone.close(&mut self.cx);
        }
        self.cx.helper_has_gone = self.cx.helper.has_gone();
        let checks_losses = self.losses_checked_at.elapsed() >= LOSS_CHECK_INTERVAL;
        let mut is_stale = false;
        for device in wanted.into_values() {
            is_stale |= self.reconcile_device(device, checks_losses);
        }
        if checks_losses {
            self.losses_checked_at = Instant::now();
        }
        self.publish(&interfaces)?;
        if is_stale {
            self.links = Link::all()?;
        }
        Ok(())
    }

    /// True if it may have changed the link's program.
    fn reconcile_device(&mut self, device: &Device, checks_losses: bool) -> bool {
        let (index, cx) = (device.link.index, &mut self.cx);
        let (outcome, retry) = if let Some(attachment) = self.attached.get_mut(&index) {
            match attachment.device == *device {
                true if checks_losses => match attachment.check_losses(cx) {
                    Ok(()) => return false,
                    failed => (failed, Retry::AfterNextChange),
                },
                true => return false,
                false => (attachment.update(cx, device.clone()), Retry::Soon),
            }
        } else if self.failed.get_mut(&index).is_none_or(|failure| failure.is_due(device)) {
            (self.attach(device), Retry::unless_unchanged(device))
        } else {
            return false;
        };
        let earlier = self.failed.remove(&index);
        if let Err(error) = outcome {
            self.attached.remove(&index).into_iter().for_each(|broken| broken.close(&mut self.cx));
            self.failed.insert(index, Failure::new(error, retry, earlier));
        }
        true
    }

    fn attach(&mut self, device: &Device) -> Result<(), SetupError> {
        let is_free = |row: &u16| self.attached.values().all(|taken| taken.row != *row);
        let row = (0..MAX_DEVICES as u16).find(is_free).ok_or_else(|| {
            let problem = format!("the gate is on {MAX_DEVICES} devices, which is its limit");
            SetupError::new(problem, "name fewer in `interface`")
        })?;
        let above = device.controller.as_ref().filter(|_| device.inherits_program);
        if let Some(above) = above.filter(|above| !self.attached.contains_key(&above.index)) {
            let problem = format!("{} takes its program from {}", device.link.name, above.name);
            return Err(SetupError::new(problem, "see why that has none"));
        }
        let attachment = Attachment::open(&mut self.cx, device.clone(), row)?;
        self.attached.insert(device.link.index, attachment);
        Ok(())
    }

    fn describe(&self, interface: &str, device: &Device) -> InterfaceReport {
        let index = device.link.index;
        let (xdp, fallback) = match (self.attached.get(&index), self.failed.get(&index)) {
            (Some(attachment), _) => {
                (Some(attachment.info(&self.cx)), attachment.fallback_reason(&self.cx))
            }
            (None, Some(failure)) => (None, Some(failure.error.clone())),
            (None, None) => (None, Some(is_down(&device.link.name))),
        };
        InterfaceReport { interface: interface.into(), device: Some(device.into()), xdp, fallback }
    }

    fn publish(&self, interfaces: &[(String, Result<Vec<Device>, SetupError>)]) -> io::Result<()> {
        let mut report = Report { interfaces: Vec::new(), losses: self.cx.past_losses };
        for (name, devices) in interfaces {
            match devices {
                Ok(devices) => {
                    report.interfaces.extend(devices.iter().map(|one| self.describe(name, one)))
                }
                Err(error) => report.interfaces.push(InterfaceReport::by_udp(name, error.clone())),
            }
        }
        for losses in self.attached.values().map(Attachment::losses) {
            report.losses.overflow += losses.overflow;
            report.losses.undelivered += losses.undelivered;
        }
        self.report.store(Arc::new(report));
        let limits = self.attached.values().filter_map(Attachment::packet_limit);
        let max_packet = limits.fold(MAX_JUMBO_PACKET, usize::min);
        if max_packet == self.cx.steering.max_packet() {
            return Ok(());
        }
        self.cx.steering.configure(|settings| settings.max_packet = max_packet)
    }
}

fn log_changes(before: &Report, after: &Report) {
    for report in after.interfaces.iter().filter(|report| !before.interfaces.contains(report)) {
        match &report.fallback {
            Some(reason) => tracing::warn!("{}", report.warning(reason)),
            None => {
                tracing::info!(queues = report.xdp.as_ref().map(|xdp| xdp.queues), "using {report}")
            }
        }
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        self.cx.workers_are_running = false;
        std::mem::take(&mut self.attached).into_values().for_each(|one| one.close(&mut self.cx));
    }
}
