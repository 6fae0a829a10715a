//! The applications at both ends. Every byte is a function of its flow and offset, so a lost,
//! doubled or reordered one shows at once.

use crate::costs::uncounted;
use minimalt_proto::{
    ConnectionKey, Delivery, Endpoint, Event, Failure, Framing, Identity, Incoming, MoveHint,
    Request, ResetCode, SendState, SessionId, Time,
};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Index, Range};
use std::time::Duration;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FlowId(usize);

/// A request starts with its flow's number.
const TAG_LEN: usize = 4;

#[derive(Debug, Clone, Copy)]
pub struct Plan {
    /// The server refuses all but "echo".
    pub service: &'static str,
    pub request: usize,
    pub response: usize,
    /// The service answers only after the client's half-close.
    pub answers_after_end: bool,
    /// The client reads nothing for this long.
    pub stall: Duration,
    /// The client holds its end back for this long.
    pub linger: Duration,
    /// The client writes no more than this many bytes until this long after the start.
    pub pause: (usize, Duration),
    pub abort_after: Option<Duration>,
    /// Each end sends this many datagrams as soon as it knows the flow.
    pub datagrams: u16,
    /// The length of the first; later ones are a little shorter.
    pub datagram_len: usize,
    pub max_delay: Duration,
    pub with_user: bool,
    pub own_tunnel: bool,
}

impl Plan {
    /// The paper's 28-byte request and 58-byte reply.
    pub fn exchange() -> Self {
        Self::sized(28, 58)
    }

    pub fn sized(request: usize, response: usize) -> Self {
        Self {
            service: "echo",
            request: request.max(TAG_LEN),
            response,
            answers_after_end: false,
            stall: Duration::ZERO,
            linger: Duration::ZERO,
            pause: (0, Duration::ZERO),
            abort_after: None,
            datagrams: 0,
            datagram_len: 100,
            max_delay: Duration::ZERO,
            with_user: false,
            own_tunnel: false,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Clean,
    Aborted,
    Failed(Failure),
}

#[derive(Debug)]
pub struct Flow {
    pub plan: Plan,
    pub started: Time,
    pub answered: Option<Time>,
    pub outcome: Option<Outcome>,
    /// Bytes of the response that the client has read.
    pub received: usize,
    /// How often the service was handed the request.
    pub deliveries: u32,
    /// The numbers of the datagrams that the client and the service got.
    pub datagrams: [BTreeSet<u16>; 2],
    pub caller: Option<Identity>,
    /// As the client and the service saw it.
    pub sessions: [Option<SessionId>; 2],
}

impl Flow {
    /// From the request to the end of the response.
    pub fn latency(&self) -> Duration {
        self.answered.expect("the flow was answered") - self.started
    }
}

/// One end of a flow.
#[derive(Default)]
struct End {
    flow: Option<usize>,
    incoming: Option<Incoming>,
    tag: Vec<u8>,
    written: usize,
    read: usize,
    sent_datagrams: bool,
    finished: bool,
    saw_end: bool,
}

#[derive(Default)]
pub struct Flows {
    /// A peer lies, so the applications read whatever comes, and check nothing.
    pub expect_lies: bool,
    flows: Vec<Flow>,
    /// The client's ends, then the server's.
    ends: [BTreeMap<ConnectionKey, End>; 2],
    /// When a client end has something planned.
    alarms: Vec<(Time, ConnectionKey)>,
}

/// A request starts with its flow's number.
fn content(flow: usize, from_server: bool, offsets: Range<usize>) -> Vec<u8> {
    const STEP: u64 = 0x9e37_79b9_7f4a_7c15;
    let first = offsets.start as u64 + ((flow as u64) << 33) + (u64::from(from_server) << 32);
    let (mut bytes, mut mixed) = (vec![0; offsets.len()], first.wrapping_mul(STEP));
    for byte in &mut bytes {
        (*byte, mixed) = ((mixed >> 56) as u8, mixed.wrapping_add(STEP));
    }
    let tag = &flow.to_le_bytes()[..if from_server { 0 } else { TAG_LEN }];
    bytes.iter_mut().zip(tag.iter().skip(offsets.start)).for_each(|(byte, tag)| *byte = *tag);
    bytes
}

fn datagram(flow: usize, from_server: bool, plan: &Plan, number: u16) -> Vec<u8> {
    let (start, len) = (TAG_LEN + usize::from(number), plan.datagram_len);
    content(flow, from_server, start..start + len.saturating_sub(usize::from(number % 8)))
}

impl Index<FlowId> for Flows {
    type Output = Flow;

    fn index(&self, id: FlowId) -> &Flow {
        &self.flows[id.0]
    }
}

impl Flows {
    pub fn iter(&self) -> impl Iterator<Item = &Flow> {
        self.flows.iter()
    }

    pub(crate) fn add(&mut self, plan: Plan, now: Time) -> FlowId {
        self.flows.push(Flow {
            plan,
            started: now,
            answered: None,
            received: 0,
            outcome: None,
            deliveries: 0,
            datagrams: Default::default(),
            caller: None,
            sessions: [None; 2],
        });
        FlowId(self.flows.len() - 1)
    }

    pub(crate) fn start(
        &mut self,
        endpoint: &mut Endpoint,
        request: Request,
        FlowId(id): FlowId,
        now: Time,
    ) {
        let plan = self.flows[id].plan;
        match endpoint.connect(request) {
            Err(failure) => self.flows[id].outcome = Some(Outcome::Failed(failure)),
            Ok(key) => {
                self.ends[0].insert(key, End { flow: Some(id), ..End::default() });
                let spans =
                    [plan.stall, plan.linger, plan.pause.1].into_iter().chain(plan.abort_after);
                self.alarms
                    .extend(spans.filter(|span| !span.is_zero()).map(|span| (now + span, key)));
                self.pump(endpoint, false, key, now);
            }
        }
    }

    pub(crate) fn on_event(
        &mut self,
        endpoint: &mut Endpoint,
        is_server: bool,
        event: Event,
        now: Time,
    ) {
        match event {
            Event::Incoming(incoming) if incoming.service.as_str() == "echo" => {
                endpoint.accept(incoming.connection);
                self.ends[1].insert(
                    incoming.connection,
                    End { incoming: Some(incoming), ..End::default() },
                );
                self.pump(endpoint, true, incoming.connection, now);
            }
            Event::Incoming(incoming) => {
                endpoint.reset(incoming.connection, ResetCode::NoSuchService);
                endpoint.release(incoming.connection);
            }
            Event::Changed(key) => self.pump(endpoint, is_server, key, now),
            Event::MoveHint(tunnel) => self.migrate(endpoint, is_server, tunnel, now),
            Event::Rejected { .. } => {}
            other => panic!("unexpected {other:?}"),
        }
    }

    /// The tunnel comes back to the same endpoint, under new keys.
    fn migrate(&mut self, endpoint: &mut Endpoint, is_server: bool, tunnel: MoveHint, now: Time) {
        let side = usize::from(is_server);
        let Some(moved) = endpoint.export_tunnel(tunnel, |key| self.ends[side].contains_key(&key))
        else {
            return;
        };
        let held: Vec<_> = moved.held_connections().collect();
        let renamed = endpoint.import_tunnel(moved);
        for (_, key) in self.alarms.iter_mut().filter(|_| !is_server) {
            *key = *renamed.get(key).unwrap_or(key);
        }
        for old in held {
            let end = self.ends[side].remove(&old).expect("it could move");
            self.ends[side].insert(renamed[&old], end);
            self.pump(endpoint, is_server, renamed[&old], now);
        }
    }

    pub(crate) fn wake_at(&self) -> Time {
        self.alarms.iter().map(|(at, _)| *at).min().unwrap_or(Time::NEVER)
    }

    pub(crate) fn resume(&mut self, endpoint: &mut Endpoint, is_server: bool, now: Time) {
        let due: Vec<_> = self.alarms.extract_if(.., |(at, _)| !is_server && *at <= now).collect();
        for (_, key) in due {
            if self.ends[0].contains_key(&key) {
                self.pump(endpoint, false, key, now);
            }
        }
    }

    /// The client's key for a flow that has not ended.
    pub fn key(&self, id: FlowId) -> ConnectionKey {
        *self.ends[0].iter().find(|(_, end)| end.flow == Some(id.0)).expect("it is open").0
    }

    /// What the client of this flow sends as that datagram.
    pub fn datagram(&self, id: FlowId, number: u16) -> Vec<u8> {
        datagram(id.0, false, &self[id].plan, number)
    }

    pub(crate) fn forget_server_side(&mut self) {
        self.ends[1].clear();
    }

    fn pump(&mut self, endpoint: &mut Endpoint, is_server: bool, key: ConnectionKey, now: Time) {
        let ends = &mut self.ends[usize::from(is_server)];
        let end = ends.get_mut(&key).expect("events are only for held connections");
        let client_plan =
            end.flow.filter(|_| !is_server).map(|id| (self.flows[id].plan, self.flows[id].started));
        let after = |span: fn(&Plan) -> Duration| {
            client_plan.is_none_or(|(plan, start)| now >= start + span(&plan))
        };
        if self.expect_lies {
            let framing = if is_server { Framing::Framed } else { Framing::Raw };
            let all = |slices: &[std::io::IoSlice]| slices.iter().map(|slice| slice.len()).sum();
            end.saw_end = endpoint.deliver(key, framing, all) == Delivery::End;
            endpoint.take_datagrams(key, |_, _| true);
        } else if after(|plan| plan.stall) {
            end.read(endpoint, key, &mut self.flows, now);
            end.take_datagrams(endpoint, key, &mut self.flows);
        }
        if let Some(id) = end.flow {
            let (plan, is_paused) = (self.flows[id].plan, !after(|plan| plan.pause.1));
            let plan = if is_paused { Plan { request: plan.pause.0, ..plan } } else { plan };
            end.write(endpoint, key, id, &plan, !is_paused && after(|plan| plan.linger));
        }
        let status = endpoint.status(key);
        let outcome = match status.failure {
            Some(failure) => Outcome::Failed(failure),
            None if !is_server && after(|plan| plan.abort_after.unwrap_or(Duration::MAX)) => {
                Outcome::Aborted
            }
            None if end.finished
                && end.saw_end
                && endpoint.poll_flush(key) == SendState::Flushed =>
            {
                Outcome::Clean
            }
            None => return,
        };
        if let Some(id) = end.flow.filter(|_| !is_server) {
            (self.flows[id].outcome, self.flows[id].sessions[0]) = (Some(outcome), status.session);
        }
        ends.remove(&key);
        endpoint.release(key);
    }

    pub(crate) fn check_outcomes(&self) {
        assert!(
            self.ends.iter().all(BTreeMap::is_empty),
            "an application was never told of an end"
        );
        for flow in &self.flows {
            match flow.outcome.expect("every flow ends") {
                Outcome::Clean => {
                    assert_eq!(flow.sessions[0], flow.sessions[1], "session IDs differ")
                }
                Outcome::Failed(failure) if !failure.may_have_delivered() => {
                    assert_eq!(
                        flow.deliveries, 0,
                        "{failure:?} promised that nothing was delivered"
                    );
                }
                _ => {}
            }
        }
    }
}

impl End {
    fn read(&mut self, endpoint: &mut Endpoint, key: ConnectionKey, flows: &mut [Flow], now: Time) {
        let mut arrived = Vec::new();
        let delivery = endpoint.deliver(key, Framing::Raw, |slices| {
            slices
                .iter()
                .inspect(|slice| arrived.extend_from_slice(slice))
                .map(|slice| slice.len())
                .sum()
        });
        let mut rest = &arrived[..];
        while self.flow.is_none()
            && let Some((byte, after)) = rest.split_first()
        {
            self.learn_flow(*byte, self.incoming.expect("a server end"), flows);
            (self.read, rest) = (self.read + 1, after);
        }
        if let Some(id) = self.flow {
            let sent = content(id, self.incoming.is_none(), self.read..self.read + rest.len());
            assert!(rest == sent, "a wrong byte");
            self.read += rest.len();
        }
        self.saw_end = delivery == Delivery::End;
        let mut flow = self.flow.map(|id| &mut flows[id]);
        if let Some(flow) = flow.as_mut().filter(|_| self.incoming.is_none()) {
            flow.received = self.read;
        }
        let length =
            |plan: Plan| if self.incoming.is_some() { plan.request } else { plan.response };
        let expected = flow.as_ref().map_or(usize::MAX, |flow| length(flow.plan));
        assert!(self.read <= expected, "more bytes than were sent");
        assert!(!self.saw_end || self.read == expected, "a cut stream passed for a clean end");
        if let Some(flow) = flow.filter(|_| self.saw_end && self.incoming.is_none()) {
            flow.answered.get_or_insert(now);
        }
    }

    fn take_datagrams(&self, endpoint: &mut Endpoint, key: ConnectionKey, flows: &mut [Flow]) {
        let (Some(id), is_server) = (self.flow, self.incoming.is_some()) else { return };
        let flow = &mut flows[id];
        endpoint.take_datagrams(key, |number, payload| {
            assert!(payload == datagram(id, !is_server, &flow.plan, number), "a wrong datagram");
            let is_new = uncounted(|| flow.datagrams[usize::from(is_server)].insert(number));
            assert!(is_new, "a datagram was delivered twice");
            true
        });
    }

    fn learn_flow(&mut self, byte: u8, incoming: Incoming, flows: &mut [Flow]) {
        self.tag.push(byte);
        if let Ok(tag) = <[u8; TAG_LEN]>::try_from(&self.tag[..]) {
            let id = *self.flow.insert(u32::from_le_bytes(tag) as usize);
            let flow = &mut flows[id];
            flow.deliveries += 1;
            assert_eq!(flow.deliveries, 1, "a request reached the service twice");
            (flow.caller, flow.sessions[1]) = (incoming.user, Some(incoming.session));
        }
    }

    fn write(
        &mut self,
        endpoint: &mut Endpoint,
        key: ConnectionKey,
        id: usize,
        plan: &Plan,
        may_end: bool,
    ) {
        let is_server = self.incoming.is_some();
        if self.finished || (is_server && plan.answers_after_end && !self.saw_end) {
            return;
        }
        if !std::mem::replace(&mut self.sent_datagrams, true) {
            endpoint.set_max_delay(key, plan.max_delay);
            for number in 0..plan.datagrams {
                endpoint.send_datagram(key, number, &datagram(id, is_server, plan, number));
            }
        }
        let total = if is_server { plan.response } else { plan.request };
        while self.written < total {
            let Some(room) = endpoint.poll_send_space(key).checked_sub(7) else { return };
            let len =
                room.min(total - self.written).min(1 + (id * 7919 + self.written) % 30_000 + 1200);
            let bytes = content(id, is_server, self.written..self.written + len);
            endpoint.begin_message(key, 0, len);
            endpoint.write(key, &bytes);
            self.written += len;
        }
        if may_end {
            endpoint.finish(key);
            self.finished = true;
        }
    }
}
