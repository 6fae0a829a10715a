//! The gate on one device, with its sockets in the workers' hands.

use super::audit::Audit;
use super::report::XdpInfo;
use super::sockets::{Demand, Sockets};
use super::{Context, retry_while_busy};
use crate::attach::Hold;
use crate::maps::{DeviceSettings, MAX_QUEUES};
use crate::nic::{Device, Driver, Feature, Link, Transmit};
use crate::port::{Order, Queue};
use crate::{AttachMode, Preference, PuzzleSender, SendMode, SetupError};
use minimalt_proto::limits::MAX_PACKET;
use std::sync::Arc;
use std::time::{Duration, Instant};

const IPV4_AND_UDP_HEADERS: usize = 28;
/// A worker lets go within one turn, unless it has stopped.
const RELEASE_PATIENCE: Duration = Duration::from_secs(1);

pub(super) struct Attachment {
    pub device: Device,
    pub slot: u16,
    hold: Hold,
    mode: AttachMode,
    /// Why this is generic mode, if native was tried.
    generic_reason: Option<SetupError>,
    /// The driver added queues when the gate came.
    has_own_queues: bool,
    /// It is known that the driver added none, for this program or an earlier one.
    has_only_usual_queues: bool,
    /// By the gate's account. Some drivers report no count.
    queues_seen: u32,
    sockets: Option<Sockets>,
    copy_reason: Option<String>,
    /// Zero-copy sockets were bound, and did not hear.
    distrusts_zero_copy: bool,
    settings: Option<DeviceSettings>,
    audit: Audit,
}

fn attach(cx: &Context, device: &Device, mode: AttachMode) -> Result<Hold, SetupError> {
    if device.inherits_program {
        return Ok(Hold::Inherited);
    }
    retry_while_busy(|| cx.helper.attach(device.link.index, mode)).map_err(|error| {
        let action = format!("attach to {} in {} mode", device.link.name, mode.name());
        let refused = SetupError::refused(&action, &error);
        let is_drivers = mode == AttachMode::Native && device.link.program.is_none();
        match device.obstacles().into_iter().next().filter(|_| is_drivers) {
            Some(known) => {
                SetupError { problem: format!("{}; {}", refused.problem, known.problem), ..known }
            }
            None => refused,
        }
    })
}

impl Attachment {
    pub fn open(cx: &mut Context, mut device: Device, slot: u16) -> Result<Self, SetupError> {
        let mut mode = cx.options.attach.unwrap_or(AttachMode::Native);
        let (hold, generic_reason) = match attach(cx, &device, mode) {
            // Generic mode turns GRO off for the whole interface, so it is never taken unasked.
            Err(native)
                if cx.options.attach.is_none() && cx.options.preference == Preference::Xdp =>
            {
                mode = AttachMode::Generic;
                (attach(cx, &device, mode).map_err(|_| native.clone())?, Some(native))
            }
            result => (result?, None),
        };
        let before = device.driver.receive_queues;
        // If this fails, the next look at the device finds its new queues.
        let is_counted = Driver::of(&device.link).map(|now| device.driver = now).is_ok();
        let mut attachment = Self {
            has_only_usual_queues: is_counted
                && device.link.program.is_none()
                && device.driver.receive_queues == before,
            has_own_queues: device.driver.receive_queues > before,
            device,
            slot,
            hold,
            mode,
            generic_reason,
            queues_seen: 0,
            sockets: None,
            copy_reason: None,
            distrusts_zero_copy: false,
            settings: None,
            audit: Audit::default(),
        };
        if let Err(error) = attachment.serve(cx) {
            attachment.close(cx);
            return Err(error);
        }
        if matches!(attachment.hold, Hold::Dispatcher) {
            // A dead gate passes everything, so this only frees its place and its maps.
            let _ = cx.helper.remove_dead_gates(attachment.device.link.index);
        }
        attachment.note_program();
        Ok(attachment)
    }

    fn note_program(&mut self) {
        let mut links = Link::all().unwrap_or_default().into_iter();
        let own = links.find(|link| link.index == self.device.link.index);
        self.device.link.program = own.and_then(|link| link.program);
    }

    /// Follows a change in the device. After an error it must be closed.
    pub fn update(&mut self, cx: &mut Context, device: Device) -> Result<(), SetupError> {
        let old = std::mem::replace(&mut self.device, device);
        if old.driver.receive_queues != self.device.driver.receive_queues {
            (self.queues_seen, self.has_own_queues, self.has_only_usual_queues) = (0, false, false);
        }
        if old.link.program != self.device.link.program && !self.is_still_attached() {
            // Until the sockets are served again, the gate must not send by what was true before.
            self.forget_settings(cx);
            self.has_only_usual_queues = false;
            self.has_own_queues &= self.device.link.program.is_some();
            self.hold = attach(cx, &self.device, self.mode)?;
            self.device.driver = Driver::of(&self.device.link)?;
            self.note_program();
        }
        if old.interface != self.device.interface {
            self.close_sockets(cx);
        }
        self.serve(cx)
    }

    /// Another program may have rebuilt a dispatcher with or without the gate.
    fn is_still_attached(&self) -> bool {
        match self.hold {
            Hold::Link { .. } => self.device.link.program.is_some(),
            Hold::Dispatcher => false,
            Hold::Inherited => true,
        }
    }

    /// Call about once a second. After an error it must be closed.
    pub fn audit(&mut self, cx: &mut Context) -> Result<(), SetupError> {
        let delivery = cx.program(|program| program.delivery(self.slot));
        self.queues_seen = self.queues_seen.max(delivery.queues_wanted as u32);
        let sockets = self.sockets.iter().flat_map(|sockets| &sockets.all);
        if self
            .audit
            .finds_failure(delivery.redirected, sockets.map(|socket| socket.reached()).sum())
        {
            if !self.is_zero_copy() {
                let name = &self.device.link.name;
                return Err(SetupError::new(
                    format!(
                        "packets that the gate takes on {name} do not reach its AF_XDP sockets"
                    ),
                    "name the link that receives them in `interface`, or set datapath = \"udp\"",
                ));
            }
            self.distrusts_zero_copy = true;
            self.close_sockets(cx);
        }
        self.serve(cx)
    }

    /// Brings the sockets, and what the gate knows of the device, up to date.
    fn serve(&mut self, cx: &mut Context) -> Result<(), SetupError> {
        let queues = self.device.driver.receive_queues.max(self.queues_seen).clamp(1, MAX_QUEUES);
        let demand = Demand::new(queues, self.device.link.mtu);
        if self.sockets.as_ref().is_none_or(|sockets| sockets.demand != demand) {
            self.close_sockets(cx);
            let sockets = self.bind(cx, demand)?;
            cx.program(|program| {
                program.clear_delivery(self.slot)?;
                sockets.all.iter().try_for_each(|socket| program.set_socket(self.slot, socket))
            })?;
            self.sockets = Some(sockets);
            self.hand_out_sockets(cx);
        }
        let settings = DeviceSettings {
            max_packet: self.max_packet() as u16,
            takes_multi_buffer: self.sockets.iter().any(|sockets| sockets.shape.multi_buffer),
            hands_up_puzzles: self.puzzles_reason(cx).is_some(),
            vlans: self.device.vlans.clone(),
        };
        if self.settings.as_ref() != Some(&settings) {
            cx.program(|program| program.set_device(self.device.link.index, self.slot, &settings))?;
            self.settings = Some(settings);
        }
        Ok(())
    }

    fn bind(&mut self, cx: &Context, demand: Demand) -> Result<Sockets, SetupError> {
        let driver = &self.device.driver;
        let passing = self.device.passing_queues(cx.possible_cpus, !self.has_only_usual_queues);
        let reason = match cx.options.zero_copy {
            Some(false) => "xdp.zero_copy is false".into(),
            _ if self.mode == AttachMode::Generic => "generic mode always copies".into(),
            _ if self.distrusts_zero_copy => {
                "packets did not reach the sockets in zero-copy mode".into()
            }
            _ if driver.has(Feature::ZeroCopy) == Some(false) => {
                format!("{} has no zero-copy", driver.name)
            }
            _ => {
                match Sockets::bind(cx, &self.device, demand, demand.queues.saturating_sub(passing))
                {
                    Ok(sockets) => {
                        self.copy_reason = (passing > 0).then(|| {
                        format!("the last {passing} queues may go with the program, and {} crashes if they are zero-copy then", driver.name)
                    });
                        return Ok(sockets);
                    }
                    Err(error) => error.problem,
                }
            }
        };
        self.copy_reason = Some(reason);
        Sockets::bind(cx, &self.device, demand, 0)
    }

    fn is_zero_copy(&self) -> bool {
        self.sockets.as_ref().is_some_and(|sockets| sockets.shape.zero_copy)
    }

    /// What the link can carry, and at least a standard packet.
    fn link_packet(&self) -> usize {
        (self.device.link.mtu as usize).saturating_sub(IPV4_AND_UDP_HEADERS).max(MAX_PACKET)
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
        self.device.cannot_transmit(Transmit {
            mode: self.mode,
            zero_copy: self.is_zero_copy(),
            has_own_queues: self.has_own_queues,
            cpus: cx.possible_cpus,
            is_trusted: cx.options.puzzles == Some(PuzzleSender::Gate),
        })
    }

    fn queues(&self) -> u32 {
        self.sockets.as_ref().map_or(0, |sockets| sockets.demand.queues)
    }

    fn send_mode(&self, cx: &Context) -> SendMode {
        match cx.options.send {
            // The kernel adds the VLAN tag, and chooses the port of a bond.
            _ if !self.device.is_the_interface() => SendMode::Udp,
            Some(chosen) => chosen,
            None if self.is_zero_copy() => SendMode::Xdp,
            // In copy mode GSO measures faster for a batch, and AF_XDP for a packet or two. With
            // several queues the two ways could take different ones, and reorder a tunnel.
            None if self.mode == AttachMode::Native && self.queues() == 1 => SendMode::Mixed,
            None => SendMode::Udp,
        }
    }

    fn hand_out_sockets(&self, cx: &Context) {
        let (send, send_queues) = (self.send_mode(cx), self.device.driver.send_queues);
        let sockets = self.sockets.iter().flat_map(|sockets| &sockets.all);
        for (socket, worker) in sockets.zip(cx.workers.iter().cycle()) {
            let can_send = send_queues == 0 || socket.queue() < send_queues;
            let queue = Queue {
                device: self.device.link.index,
                interface: self.device.interface,
                send: if can_send { send } else { SendMode::Udp },
                sends_on_any_link: cx.options.send == Some(SendMode::Xdp),
                is_generic: self.mode == AttachMode::Generic,
                is_spread: self.queues() as usize >= cx.workers.len(),
            };
            worker.send(Order::Add(socket.clone(), queue));
        }
    }

    fn forget_settings(&mut self, cx: &Context) {
        cx.program(|program| program.forget_device(self.device.link.index));
        self.settings = None;
    }

    fn close_sockets(&mut self, cx: &mut Context) {
        self.forget_settings(cx);
        let Some(Sockets { all, .. }) = self.sockets.take() else { return };
        cx.workers.iter().for_each(|worker| worker.send(Order::Remove(self.device.link.index)));
        let deadline = Instant::now() + RELEASE_PATIENCE;
        while cx.workers_run
            && all.iter().any(|socket| Arc::strong_count(socket) > 1)
            && Instant::now() < deadline
        {
            std::thread::sleep(Duration::from_millis(1));
        }
        cx.closed.overflow += all.iter().map(|socket| socket.overflows()).sum::<u64>();
        let redirected = cx.program(|program| program.delivery(self.slot)).redirected;
        let reached: u64 = all.iter().map(|socket| socket.reached()).sum();
        let unread: u64 = all.iter().map(|socket| socket.unread()).sum();
        let undelivered = std::mem::take(&mut self.audit).undelivered;
        cx.closed.undelivered += unread + undelivered.max(redirected.saturating_sub(reached));
    }

    pub fn close(mut self, cx: &mut Context) {
        self.close_sockets(cx);
        if matches!(self.hold, Hold::Dispatcher)
            && let Err(error) = cx.helper.leave(self.device.link.index)
        {
            tracing::warn!(
                "cannot take the gate out of the dispatcher on {}: {error}",
                self.device.link.name
            );
        }
    }

    pub fn losses(&self) -> super::Losses {
        let sockets = self.sockets.iter().flat_map(|sockets| &sockets.all);
        super::Losses {
            overflow: sockets.map(|socket| socket.overflows()).sum(),
            undelivered: self.audit.undelivered,
        }
    }

    /// Why this is less than what was asked for.
    pub fn shortfall(&self, cx: &Context) -> Option<SetupError> {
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
            alone_reason: match (&self.hold, &cx.helper.cannot_share) {
                (_, Some(reason)) => Some(reason.on_one_line()),
                (Hold::Link { .. }, None) => {
                    Some("no dispatcher could be pinned and attached".into())
                }
                (Hold::Dispatcher | Hold::Inherited, None) => None,
            },
            queues: self.queues(),
            zero_copy_queues: self.sockets.as_ref().map_or(0, Sockets::zero_copy_queues),
            copy_reason: self.copy_reason.clone(),
            puzzles_reason: self.puzzles_reason(cx),
            send: self.send_mode(cx),
            max_packet: self.max_packet(),
        }
    }
}
