//! A server's part in leaving a relay: it tells the client that there is one, names its own
//! addresses, and opens its NAT and firewall.

use crate::context::Context;
use crate::limits::{MAX_DIRECT_ADDRESSES, MAX_PUNCH_ADDRESSES, PUNCH_RATE, WORKER_PUNCH_RATE};
use crate::transport::SentFrame;
use crate::tunnel::Core;
use crate::wire::address::{self, ADDRESS_LEN};
use crate::wire::codec::Writer;
use crate::wire::frame::{Frame, MAX_SMALL_FRAME};
use crate::wire::header::{Header, Kind, TunnelId};
use crate::wire::probe::PUNCH_PACKET;
use crate::{PacketSink, Path, Time, Via};
use arrayvec::ArrayVec;
use serde::{Deserialize, Serialize};
use std::net::SocketAddr;

#[derive(Serialize, Deserialize)]
struct Request {
    probe: TunnelId,
    is_first: bool,
    addresses: ArrayVec<SocketAddr, MAX_PUNCH_ADDRESSES>,
}

/// It is made when a packet first comes through a relay.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Relayed {
    /// An `addresses` frame is due, with this list.
    pub due: Option<ArrayVec<[u8; ADDRESS_LEN], MAX_DIRECT_ADDRESSES>>,
    request: Option<Request>,
    repaid_at: Time,
}

fn is_relayed(path: &Path) -> bool {
    matches!(path.via, Via::Relay { .. })
}

impl Relayed {
    pub fn notify(&mut self) {
        self.due.get_or_insert_default();
    }

    /// Only a caller that a service has accepted learns the addresses, or causes punches.
    pub fn on_request(
        &mut self,
        core: &Core,
        cx: &mut Context,
        (probe, is_first): (TunnelId, bool),
        addresses: &[[u8; ADDRESS_LEN]],
    ) {
        if cx.config.hole_punching
            && core.has_served
            && PUNCH_RATE.take(&mut self.repaid_at, cx.now)
            && WORKER_PUNCH_RATE.take(&mut cx.punches_repaid_at, cx.now)
        {
            let addresses =
                addresses.iter().copied().map(address::decode).filter(address::is_remote);
            let addresses = addresses.take(MAX_PUNCH_ADDRESSES).collect();
            self.request = Some(Request { probe, is_first, addresses });
        }
    }

    /// Call before the answer is written, so that the NAT is open by the time the client probes.
    pub fn send_punches(&mut self, core: &Core, cx: &mut Context, sink: &mut dyn PacketSink) {
        let Some(Request { probe, is_first, addresses }) = self.request.take() else { return };
        let Some(caller) = core.path.validated().filter(is_relayed) else { return };
        let mut marked: [u8; PUNCH_PACKET] = cx.host.random();
        Header { kind: Kind::Answer, id: probe, nonce: u64::from_ne_bytes(cx.host.random()) }
            .write(&mut marked);
        let is_udp = matches!(caller.via, Via::Relay { by_tcp: false, .. });
        let proved = Some(caller.remote).filter(|remote| is_udp && address::is_remote(remote));
        // The others have proved nothing, so they get no bytes.
        let others = addresses.into_iter().filter(|other| Some(*other) != proved);
        let all = proved.map(|remote| (remote, &marked[..])).into_iter();
        for (remote, packet) in all.chain(others.map(|remote| (remote, &[][..]))) {
            if let Some(path) = cx.host.route([(remote, Via::Udp)]) {
                // A punch that reached the client's NAT before its probe left could take its port.
                sink.punch(path, packet, is_first);
                cx.counters.punches_sent += 1;
            }
        }
        let own = cx.host.platform.direct_addresses().into_iter().take(MAX_DIRECT_ADDRESSES);
        self.due = Some(own.map(address::encode).collect());
    }

    pub fn write_frames(&mut self, core: &mut Core, out: &mut Writer) {
        let Some(addresses) = self.due.take_if(|_| out.room() >= MAX_SMALL_FRAME) else { return };
        if is_relayed(&core.path.active()) {
            let count = addresses.len().min((out.room() - MAX_SMALL_FRAME) / ADDRESS_LEN);
            Frame::Addresses(&addresses[..count]).write(out);
            // A peer that does not know the frame would not acknowledge it.
            Frame::Ping.write(out);
            core.recovery.record(SentFrame::Addresses);
        }
    }
}
