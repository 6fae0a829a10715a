//! The gate on one device, and the sockets that the workers read there.

use super::handover::SavedAttachment;
use super::loss_detector::LossDetector;
use super::report::{Losses, XdpInfo};
use super::sockets::{Requirements, Sockets};
use super::{Context, retry_while_busy};
use crate::attach::Attached;
use crate::carrier::{NextHops, XdpCarrier};
use crate::error::refused;
use crate::nic::{Device, Driver, Feature, Link, TransmitSetup};
use crate::xsk::{Socket, Xsk};
use crate::{AttachMode, DeviceSettings, Preference, PuzzleSender, SendMode};
use minimalt_io::bindings::MAX_QUEUES;
use minimalt_io::handover::Descriptor;
use minimalt_io::{CarrierId, PortCounters, SetupError, ip_and_udp_headers};
use minimalt_proto::limits::MAX_PACKET;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A worker drops its sockets within one turn, unless it has stopped.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct Attachment {
    pub device: Device,
    pub row: u16,
    attached: Attached,
    mode: AttachMode,
    /// Why this is generic mode, if native was tried.
    generic_reason: Option<SetupError>,
    /// The driver added queues when the gate was attached.
    has_own_queues: bool,
    /// It is known that the driver added none, for this program or an earlier one.
    has_only_usual_queues: bool,
    /// As the gate has seen them. Some drivers report no count.
    queues_seen: u32,
    sockets: Option<Sockets>,
    copy_reason: Option<String>,
    /// Zero-copy sockets were bound, and received nothing.
    zero_copy_has_failed: bool,
    settings: Option<DeviceSettings>,
    loss_detector: LossDetector,
}

fn attach(cx: &Context, device: &Device, mode: AttachMode) -> Result<Attached, SetupError> {
    if device.inherits_program {
        return Ok(Attached::Inherited);
    }
    retry_while_busy(|| cx.helper.attach(device.link.index, mode)).map_err(|error| {
        let action = format!("attach to {} in {} mode", device.link.name, mode.name());
        let refused = refused(&action, &error);
        let is_drivers_fault = mode == AttachMode::Native && device.link.program.is_none();
        match device.obstacles().into_iter().next().filter(|_| is_drivers_fault) {
            Some(known) => {
                SetupError { problem: format!("{}; {}", refused.problem, known.problem), ..known }
            }
            None => refused,
        }
    })
}

impl Attachment {
    pub fn open(cx: &mut Context, mut device: Device, row: u16) -> Result<Self, SetupError> {
        let mut saved = cx.inherited.remove(&device.link.index);
        let mut mode = (saved.as_ref().map(|saved| saved.mode))
            .or(cx.options.attach)
            .unwrap_or(AttachMode::Native);
        let link = saved.as_mut().and_then(|saved| saved.link.take());
        let first_try =
            link.map_or_else(|| attach(cx, &device, mode), |link| Ok(Attached::Link(link.0)));
        let (attached, generic_reason) = match first_try {
            // Generic mode turns GRO off for the whole interface, so it is used only if XDP is demanded.
            Err(native)
                if cx.options.attach.is_none() && cx.options.preference == Preference::Xdp =>
            {
                mode = AttachMode::Generic;
                (attach(cx, &device, mode).map_err(|_| native.clone())?, Some(native))
            }
            result => (result?, None),
        };
        let before = device.driver.receive_queues;
        // If this fails, the next poll of the device finds its new queues.
        let is_counted = Driver::of(&device.link).map(|now| device.driver = now).is_ok();
        let mut attachment = Self {
            has_only_usual_queues: is_counted
                && device.link.program.is_none()
                && device.driver.receive_queues == before,
            has_own_queues: device.driver.receive_queues > before,
            device,
            row,
            attached,
            mode,
            generic_reason,
            queues_seen: 0,
            sockets: None,
            copy_reason: None,
            zero_copy_has_failed: false,
            settings: None,
            loss_detector: LossDetector::default(),
        };
        saved.into_iter().for_each(|saved| attachment.restore(&saved));
        if let Err(error) = attachment.configure(cx) {
            attachment.close(cx);
            return Err(error);
        }
        if matches!(attachment.attached, Attached::Dispatcher) {
            // A gate whose daemon has gone passes everything, so this only frees its position and maps.
            let _ = cx.helper.remove_dead_gates(attachment.device.link.index);
        }
        attachment.read_program_id();
        Ok(attachment)
    }

    pub fn save(&self) -> io::Result<SavedAttachment> {
        let link = match &self.attached {
            Attached::Link(link) => Some(Descriptor(link.try_clone()?)),
            Attached::Dispatcher | Attached::Inherited => None,
        };
        Ok(SavedAttachment {
            mode: self.mode,
            link,
            has_own_queues: self.has_own_queues,
            has_only_usual_queues: self.has_only_usual_queues,
            queues_seen: self.queues_seen,
            zero_copy_has_failed: self.zero_copy_has_failed,
        })
    }

    fn restore(&mut self, saved: &SavedAttachment) {
        self.has_own_queues = saved.has_own_queues;
        self.has_only_usual_queues = saved.has_only_usual_queues;
        self.queues_seen = saved.queues_seen;
        self.zero_copy_has_failed = saved.zero_copy_has_failed;
    }

    fn read_program_id(&mut self) {
        self.device.link.program =
            Link::get(self.device.link.index).ok().and_then(|link| link.program);
    }

    /// Follows a change in the device. After an error it must be closed.
    pub fn update(&mut self, cx: &mut Context, device: Device) -> Result<(), SetupError> {
        let old = std::mem::replace(&mut self.device, device);
        if old.driver.receive_queues != self.device.driver.receive_queues {
            (self.queues_seen, self.has_own_queues, self.has_only_usual_queues) = (0, false, false);
        }
        if old.link.program != self.device.link.program && !self.is_still_attached() {
            // Attaching may change the queues, so the gate must not send until it is reconfigured.
            self.forget_settings(cx);
            self.has_only_usual_queues = false;
            self.has_own_queues &= self.device.link.program.is_some();
            self.attached = attach(cx, &self.device, self.mode)?;
            self.device.driver = Driver::of(&self.device.link)?;
            self.read_program_id();
        }
        if old.interface != self.device.interface {
            self.close_sockets(cx);
        }
        self.configure(cx)
    }

    /// Another program may have rebuilt a dispatcher with or without the gate.
    fn is_still_attached(&self) -> bool {
        match self.attached {
            Attached::Link(_) => self.device.link.program.is_some(),
            Attached::Dispatcher => false,
            Attached::Inherited => true,
        }
    }

    /// Call about once a second. After an error it must be closed.
    pub fn check_losses(&mut self, cx: &mut Context) -> Result<(), SetupError> {
        let delivery = cx.program.delivery(self.row);
        self.queues_seen = self.queues_seen.max(delivery.queues_wanted as u32);
        let reached = self.sockets().iter().map(|socket| socket.reached()).sum();
        if self.loss_detector.finds_failure(delivery.redirected, reached) {
            if !self.is_zero_copy() {
                let name = &self.device.link.name;
                return Err(SetupError::new(
                    format!(
                        "packets that the gate takes on {name} do not reach its AF_XDP sockets"
                    ),
                    "name the link that receives them in `interface`, or set datapath = \"udp\"",
                ));
            }
            self.zero_copy_has_failed = true;
            self.close_sockets(cx);
        }
        self.configure(cx)
    }

    /// Brings the sockets, and what the gate knows of the device, up to date.
    pub fn configure(&mut self, cx: &mut Context) -> Result<(), SetupError> {
        let queues = self.device.driver.receive_queues.max(self.queues_seen).clamp(1, MAX_QUEUES);
        let requirements = Requirements::new(queues, self.device.link.mtu);
        if self.sockets.as_ref().is_none_or(|sockets| sockets.requirements != requirements) {
            self.close_sockets(cx);
            let sockets = self.bind(cx, requirements)?;
            cx.program.set_sockets(self.row, &sockets.all)?;
            self.sockets = Some(sockets);
            self.give_sockets_to_workers(cx);
        }
        let settings = DeviceSettings {
            max_packet: self.max_packet() as u16,
            takes_multi_buffer: self.sockets.iter().any(|sockets| sockets.config.multi_buffer),
            daemon_sends_puzzles: self.puzzles_reason(cx).is_some(),
            vlans: self.device.vlans.clone(),
        };
        if self.settings.as_ref() != Some(&settings) {
            cx.program.set_device(self.device.link.index, self.row, &settings)?;
            self.settings = Some(settings);
        }
        Ok(())
    }

    /// In zero-copy mode if possible.
    fn bind(&mut self, cx: &Context, needs: Requirements) -> Result<Sockets, SetupError> {
        let driver = &self.device.driver.name;
        let temporary = self.device.temporary_queues(cx.possible_cpus, !self.has_only_usual_queues);
        let zero_copy = if cx.options.zero_copy == Some(false) {
            Err("xdp.zero_copy is false".into())
        } else if self.mode == AttachMode::Generic {
            Err("generic mode always copies".into())
        } else if self.zero_copy_has_failed {
            Err("packets did not reach the sockets in zero-copy mode".into())
        } else if self.device.driver.has(Feature::ZeroCopy) == Some(false) {
            Err(format!("{driver} has no zero-copy"))
        } else {
            let queues = needs.queues.saturating_sub(temporary);
            Sockets::bind(cx, &self.device, needs, queues).map_err(|error| error.problem)
        };
        self.copy_reason = match &zero_copy {
            Ok(_) if temporary == 0 => None,
            Ok(_) => Some(format!(
                "the last {temporary} queues may go with the program, and {driver} crashes if they are zero-copy then"
            )),
            Err(reason) => Some(String::clone(reason)),
        };
        zero_copy.or_else(|_| Sockets::bind(cx, &self.device, needs, 0))
    }

    fn is_zero_copy(&self) -> bool {
        self.sockets.as_ref().is_some_and(|sockets| sockets.config.zero_copy)
    }

    /// What the link can carry, and at least a standard packet.
    fn link_packet(&self) -> usize {
        (self.device.link.mtu as usize).saturating_sub(ip_and_udp_headers(false)).max(MAX_PACKET)
    }

    fn max_packet(&self) -> usize {
        // In generic mode a longer one may be several that the kernel has merged.
        let sockets = self.sockets.as_ref().filter(|_| self.mode == AttachMode::Native);
        sockets.map_or(MAX_PACKET, Sockets::max_packet).min(self.link_packet())
    }

    /// The longest packet that peers may be asked for, if the link could carry a longer one.
    pub fn packet_limit(&self) -> Option<usize> {
        Some(self.max_packet()).filter(|max| *max < self.link_packet())
    }

    fn puzzles_reason(&self, cx: &Context) -> Option<&'static str> {
        if cx.options.puzzles == Some(PuzzleSender::Daemon) {
            return Some("xdp.puzzles is \"daemon\"");
        }
        self.device.cannot_transmit(TransmitSetup {
            mode: self.mode,
            zero_copy: self.is_zero_copy(),
            has_own_queues: self.has_own_queues,
            cpus: cx.possible_cpus,
            is_trusted: cx.options.puzzles == Some(PuzzleSender::Gate),
        })
    }

    fn send_mode(&self, cx: &Context) -> SendMode {
        match cx.options.send {
            // The kernel adds the VLAN tag, and chooses the port of a bond.
            _ if !self.device.is_the_interface() => SendMode::Udp,
            Some(chosen) => chosen,
            None if self.is_zero_copy() => SendMode::Xdp,
            // In copy mode GSO is faster for a batch, and AF_XDP for a packet or two. With several
            // queues the two ways could take different ones, and reorder a tunnel.
            None if self.mode == AttachMode::Native && self.sockets().len() == 1 => SendMode::Mixed,
            None => SendMode::Udp,
        }
    }

    fn sockets(&self) -> &[Arc<Socket>] {
        self.sockets.as_ref().map_or(&[], |sockets| &sockets.all)
    }

    fn carrier_id(&self) -> CarrierId {
        CarrierId("AF_XDP", self.device.link.index)
    }

    /// Queue `i` goes to worker `i % workers`.
    fn give_sockets_to_workers(&self, cx: &Context) {
        let mode = self.send_mode(cx);
        let send_queues = match (mode, self.device.driver.send_queues) {
            (SendMode::Udp, _) => 0,
            (_, 0) => u32::MAX,
            (_, reported) => reported,
        };
        for (index, worker) in cx.workers.iter().enumerate().take(self.sockets().len()) {
            let sockets = self.sockets()[index..].iter().step_by(cx.workers.len());
            let carrier = XdpCarrier {
                sockets: sockets.cloned().map(Xsk::new).collect(),
                device: self.device.link.index,
                interface: self.device.interface,
                send_queues,
                is_mixed: mode == SendMode::Mixed,
                next_hops: NextHops::new(
                    cx.next_hops.clone(),
                    cx.options.send == Some(SendMode::Xdp),
                ),
                is_generic: self.mode == AttachMode::Generic,
                is_spread: self.sockets().len() >= cx.workers.len(),
                counters: PortCounters::default(),
            };
            worker.set_carrier(self.carrier_id(), Some(Box::new(carrier)));
        }
    }

    pub fn forget_settings(&mut self, cx: &Context) {
        cx.program.forget_device(self.device.link.index);
        self.settings = None;
    }

    pub fn close_sockets(&mut self, cx: &mut Context) {
        self.forget_settings(cx);
        let Some(Sockets { all, .. }) = self.sockets.take() else { return };
        cx.workers.iter().for_each(|worker| worker.set_carrier(self.carrier_id(), None));
        let deadline = Instant::now() + RELEASE_TIMEOUT;
        while cx.workers_are_running
            && all.iter().any(|socket| Arc::strong_count(socket) > 1)
            && Instant::now() < deadline
        {
            std::thread::sleep(Duration::from_millis(1));
        }
        cx.past_losses.overflow += all.iter().map(|socket| socket.overflows()).sum::<u64>();
        let redirected = cx.program.delivery(self.row).redirected;
        let reached: u64 = all.iter().map(|socket| socket.reached()).sum();
        let unread: u64 = all.iter().map(|socket| socket.unread()).sum();
        let undelivered = std::mem::take(&mut self.loss_detector).undelivered;
        cx.past_losses.undelivered += unread + undelivered.max(redirected.saturating_sub(reached));
    }

    pub fn close(mut self, cx: &mut Context) {
        self.close_sockets(cx);
        if matches!(self.attached, Attached::Dispatcher)
            && let Err(error) = cx.helper.leave(self.device.link.index)
        {
            tracing::warn!(
                "cannot take the gate out of the dispatcher on {}: {error}",
                self.device.link.name
            );
        }
    }

    pub fn losses(&self) -> Losses {
        Losses {
            overflow: self.sockets().iter().map(|socket| socket.overflows()).sum(),
            undelivered: self.loss_detector.undelivered,
        }
    }

    /// Why it did not get the mode that was asked for.
    pub fn fallback_reason(&self, cx: &Context) -> Option<SetupError> {
        let problem = "the helper process has gone, so the gate cannot follow a change of the link";
        let orphaned = cx.helper_has_gone.then(|| SetupError::new(problem, "restart the daemon"));
        orphaned.or_else(|| self.generic_reason.clone()).or_else(|| self.refused_zero_copy(cx))
    }

    pub fn refused_zero_copy(&self, cx: &Context) -> Option<SetupError> {
        let reason = self
            .copy_reason
            .as_ref()
            .filter(|_| cx.options.zero_copy == Some(true) && !self.is_zero_copy())?;
        let problem = format!("{} runs in copy mode: {reason}", self.device.link.name);
        Some(SetupError::new(problem, "set xdp.zero_copy = \"auto\""))
    }

    pub fn info(&self, cx: &Context) -> XdpInfo {
        XdpInfo {
            mode: self.mode,
            alone_reason: match (&self.attached, &cx.helper.cannot_share) {
                (_, Some(reason)) => Some(reason.on_one_line()),
                (Attached::Link(_), None) => {
                    Some("no dispatcher could be pinned and attached".into())
                }
                (Attached::Dispatcher | Attached::Inherited, None) => None,
            },
            queues: self.sockets().len() as u32,
            zero_copy_queues: self.sockets.as_ref().map_or(0, Sockets::zero_copy_queues),
            copy_reason: self.copy_reason.clone(),
            puzzles_reason: self.puzzles_reason(cx),
            send: self.send_mode(cx),
            max_packet: self.max_packet(),
        }
    }
}
