//! Keeps the gate and its sockets on the configured interfaces, while links come, go and change.

mod attachment;
mod audit;
mod failure;
mod report;
mod sockets;

pub use report::{DeviceName, Losses, Report, Served, XdpInfo};

use crate::attach::Helper;
use crate::maps::MAX_DEVICES;
use crate::nic::{Device, Link, LinkWatch};
use crate::port::Orders;
use crate::{Options, Program, SetupError, Steering};
use arc_swap::ArcSwap;
use attachment::Attachment;
use failure::{Failure, Retry};
use minimalt_proto::limits::MAX_JUMBO_PACKET;
use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

/// Changes of queues and offloads come with no notice.
pub(crate) const POLL: Duration = Duration::from_millis(500);
const AUDIT_EVERY: Duration = Duration::from_millis(400);
/// The kernel frees closed sockets, and a dead process's links, a little later.
const BUSY_PATIENCE: Duration = Duration::from_secs(2);
const BUSY_PAUSE: Duration = Duration::from_millis(10);

fn retry_while_busy<T>(mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let deadline = Instant::now() + BUSY_PATIENCE;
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
    steering: Arc<Steering>,
    helper: Helper,
    workers: Vec<Orders>,
    helper_has_gone: bool,
    workers_run: bool,
    possible_cpus: u32,
    /// At sockets that have been closed.
    closed: Losses,
}

impl Context {
    fn program<T>(&self, act: impl FnOnce(&mut Program) -> T) -> T {
        self.steering.with_program(act).expect("there is a supervisor only with a program")
    }
}

pub(crate) struct Supervisor {
    cx: Context,
    links: Vec<Link>,
    /// Both by the device's index.
    attached: BTreeMap<u32, Attachment>,
    failed: BTreeMap<u32, Failure>,
    audited_at: Instant,
    report: Arc<ArcSwap<Report>>,
}

fn is_down(name: &str) -> SetupError {
    SetupError::new(format!("{name} is down"), format!("run `ip link set {name} up`"))
}

impl Supervisor {
    pub fn new(
        options: Options,
        steering: Arc<Steering>,
        helper: Helper,
        workers: Vec<Orders>,
        report: Arc<ArcSwap<Report>>,
    ) -> io::Result<Self> {
        let possible_cpus = aya::util::nr_cpus().map_err(|(_, error)| error)? as u32;
        let closed = Losses::default();
        let cx = Context {
            options,
            steering,
            helper,
            workers,
            helper_has_gone: false,
            workers_run: false,
            possible_cpus,
            closed,
        };
        let (attached, failed) = Default::default();
        let mut supervisor =
            Self { cx, links: Vec::new(), attached, failed, audited_at: Instant::now(), report };
        supervisor.reconcile(true)?;
        Ok(supervisor)
    }

    /// What keeps an interface that is up from XDP, or from zero-copy where that is demanded.
    pub fn unmet_demand(&self) -> Option<SetupError> {
        let served = &self.report.load().served;
        let lacks_gate = |one: &&Served| {
            let name = one.device.as_ref().map_or("", |device| &device.name);
            one.fallback != Some(is_down(name))
                && served
                    .iter()
                    .all(|other| other.interface != one.interface || other.xdp.is_none())
        };
        let refused = || self.attached.values().find_map(|one| one.refused_zero_copy(&self.cx));
        served.iter().find(lacks_gate).and_then(|one| one.fallback.clone()).or_else(refused)
    }

    /// Runs until the supervisor is taken out of `shared`.
    pub fn run(shared: &Mutex<Option<Self>>, watch: &LinkWatch) {
        let mut links_changed = true;
        loop {
            let mut guard = shared.lock().unwrap_or_else(PoisonError::into_inner);
            let Some(supervisor) = &mut *guard else { return };
            supervisor.cx.workers_run = true;
            let before = supervisor.report.load_full();
            // It fails for want of descriptors or memory, which may pass.
            let is_stale = supervisor.reconcile(links_changed).is_err();
            log_changes(&before, &supervisor.report.load());
            drop(guard);
            links_changed = watch.wait() || is_stale;
        }
    }

    fn reconcile(&mut self, links_changed: bool) -> io::Result<()> {
        if links_changed {
            self.links = Link::all()?;
        }
        let Options { interfaces, attach, .. } = &self.cx.options;
        let under = |name: &String| (name.clone(), Device::under(&self.links, name, *attach));
        let interfaces: Vec<_> = interfaces.iter().map(under).collect();
        let mut errors = interfaces.iter().filter_map(|(_, devices)| devices.as_ref().err());
        if let Some(unknown) = errors.find(|error| error.is_passing) {
            return Err(io::Error::other(unknown.problem.clone()));
        }
        // A link that is down is left alone, so that its queues can be cut and its MTU changed.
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
        let is_audit_due = self.audited_at.elapsed() >= AUDIT_EVERY;
        let mut acted = false;
        for device in wanted.into_values() {
            acted |= self.tend(device, is_audit_due);
        }
        if is_audit_due {
            self.audited_at = Instant::now();
        }
        self.publish(&interfaces)?;
        if acted {
            self.links = Link::all()?;
        }
        Ok(())
    }

    /// True if it may have changed the link's program.
    fn tend(&mut self, device: &Device, is_audit_due: bool) -> bool {
        let (index, cx) = (device.link.index, &mut self.cx);
        let (outcome, retry) = if let Some(attachment) = self.attached.get_mut(&index) {
            match attachment.device == *device {
                true if is_audit_due => match attachment.audit(cx) {
                    Ok(()) => return false,
                    failed => (failed, Retry::AfterNextChange),
                },
                true => return false,
                false => (attachment.update(cx, device.clone()), Retry::Soon),
            }
        } else if self.failed.get_mut(&index).is_none_or(|failure| failure.is_due(device)) {
            (self.attach(device), Retry::unless_still(device))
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
        let is_free = |slot: &u16| self.attached.values().all(|taken| taken.slot != *slot);
        let slot = (0..MAX_DEVICES).find(is_free).ok_or_else(|| {
            let problem = format!("the gate is on {MAX_DEVICES} devices, which is its limit");
            SetupError::new(problem, "name fewer in `interface`")
        })?;
        let above = device.controller.as_ref().filter(|_| device.inherits_program);
        if let Some(above) = above.filter(|above| !self.attached.contains_key(&above.index)) {
            let problem = format!("{} takes its program from {}", device.link.name, above.name);
            return Err(SetupError::new(problem, "see why that has none"));
        }
        let attachment = Attachment::open(&mut self.cx, device.clone(), slot)?;
        self.attached.insert(device.link.index, attachment);
        Ok(())
    }

    fn describe(&self, interface: &str, device: &Device) -> Served {
        let index = device.link.index;
        let (xdp, fallback) = match (self.attached.get(&index), self.failed.get(&index)) {
            (Some(attachment), _) => {
                (Some(attachment.info(&self.cx)), attachment.shortfall(&self.cx))
            }
            (None, Some(failure)) => (None, Some(failure.error.clone())),
            (None, None) => (None, Some(is_down(&device.link.name))),
        };
        Served { interface: interface.into(), device: Some(device.into()), xdp, fallback }
    }

    fn publish(&self, interfaces: &[(String, Result<Vec<Device>, SetupError>)]) -> io::Result<()> {
        let mut report = Report { served: Vec::new(), losses: self.cx.closed };
        for (name, devices) in interfaces {
            match devices {
                Ok(devices) => {
                    report.served.extend(devices.iter().map(|one| self.describe(name, one)))
                }
                Err(error) => report.served.push(Served::by_udp(name, error.clone())),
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
    for served in after.served.iter().filter(|served| !before.served.contains(served)) {
        match &served.fallback {
            Some(reason) => tracing::warn!("{}", served.warning(reason)),
            None => {
                tracing::info!(queues = served.xdp.as_ref().map(|xdp| xdp.queues), "using {served}")
            }
        }
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        self.cx.workers_run = false;
        std::mem::take(&mut self.attached).into_values().for_each(|one| one.close(&mut self.cx));
    }
}
