//! A socket on every receive queue of one device, in the best mode that its driver takes.

use super::{Context, retry_while_busy};
use crate::carrier::{MAX_HEADERS, VLAN_TAG};
use crate::error::refused;
use crate::nic::Device;
use crate::xsk::{Socket, SocketConfig};
use minimalt_io::SetupError;
use minimalt_proto::limits::{MAX_JUMBO_PACKET, MAX_PACKET};
use std::io;
use std::sync::Arc;

/// Divided among a device's queues, each of which has a minimum and a maximum.
const RECEIVE_BYTES: usize = 32 << 20;
const STANDARD_MTU: u32 = 1500;
/// Up to here, no driver with zero-copy needs a second buffer.
const MAX_SINGLE_BUFFER_MTU: u32 = 3046;
/// What the first buffer of a jumbo frame holds, in the drivers that split one.
const MAX_SINGLE_BUFFER_PACKET: usize = 3000;

/// If these change, the sockets are bound again.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Requirements {
    pub queues: u32,
    is_jumbo: bool,
    needs_multi_buffer: bool,
}

impl Requirements {
    pub fn new(queues: u32, mtu: u32) -> Self {
        Self {
            queues,
            is_jumbo: mtu > STANDARD_MTU,
            needs_multi_buffer: mtu > MAX_SINGLE_BUFFER_MTU,
        }
    }

    /// The best first.
    fn configs(self, zero_copy: bool) -> impl Iterator<Item = SocketConfig> {
        // igb loses every frame over 1,024 bytes with zero-copy frames of 2 KiB.
        let frame_len = if zero_copy || self.is_jumbo { 4096 } else { 2048 };
        let share = (RECEIVE_BYTES / frame_len) as u32 / self.queues.next_power_of_two();
        let receive_frames = share.clamp(512 << u32::from(zero_copy), 4096);
        let single_will_do = !(zero_copy && self.needs_multi_buffer);
        let choices = [self.is_jumbo.then_some(true), single_will_do.then_some(false)];
        (choices.into_iter().flatten()).map(move |multi_buffer| SocketConfig {
            zero_copy,
            multi_buffer,
            frame_len,
            receive_frames,
        })
    }
}

pub(super) struct Sockets {
    pub all: Vec<Arc<Socket>>,
    pub config: SocketConfig,
    pub requirements: Requirements,
}

impl Sockets {
    /// The first `zero_copy_queues` are zero-copy, and any others copy.
    pub fn bind(
        cx: &Context,
        device: &Device,
        requirements: Requirements,
        zero_copy_queues: u32,
    ) -> Result<Self, SetupError> {
        let (index, zero_copy) = (device.link.index, zero_copy_queues > 0);
        let mut failure = (0, io::ErrorKind::Unsupported.into());
        for config in requirements.configs(zero_copy) {
            let bind = |queue| {
                let config = SocketConfig { zero_copy: queue < zero_copy_queues, ..config };
                retry_while_busy(|| {
                    Socket::bind(cx.helper.open_socket(index)?, index, queue, config)
                })
                .map_err(|error| (queue, error))
            };
            match (0..requirements.queues).map(bind).collect() {
                Ok(all) => return Ok(Self { all, config, requirements }),
                Err(error) => failure = error,
            }
        }
        let ((queue, error), mode) = (failure, if zero_copy { "zero-copy" } else { "copy" });
        let action = format!("bind AF_XDP to queue {queue} of {} in {mode} mode", device.link.name);
        Err(refused(&action, &error))
    }

    pub fn zero_copy_queues(&self) -> u32 {
        self.all.iter().filter(|socket| socket.config.zero_copy).count() as u32
    }

    /// The longest UDP payload that they take.
    pub fn max_packet(&self) -> usize {
        match self.config.multi_buffer {
            true => MAX_JUMBO_PACKET,
            false => (self.config.room() - MAX_HEADERS - VLAN_TAG)
                .clamp(MAX_PACKET, MAX_SINGLE_BUFFER_PACKET),
        }
    }
}
