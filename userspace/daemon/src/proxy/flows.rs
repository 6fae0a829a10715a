//! A `[forward]` that listens on UDP. Each source has a connection of its own, which a worker carries
//! as that of a framed caller, at the other end of a socket pair.

use super::entrance::{Entrance, RETRY_PAUSE};
use super::udp_listener::{Ends, UdpListener};
use crate::async_socket::AsyncSocket;
use foldhash::HashMap;
use minimalt_io::now;
use minimalt_proto::Time;
use minimalt_rpc::frame::{HEADER_LEN, Header, Kind, MAX_DATAGRAM};
use minimalt_runtime::engine::Plaintext;
use minimalt_sodium::wipe;
use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};
use std::cell::{Cell, RefCell};
use std::io::{self, IoSlice, Read};
use std::net::Shutdown;
use std::rc::Rc;
use std::time::Duration;
use tokio::time::{sleep, timeout};

/// A quarter of the connections that a tunnel allows. A resolver uses a new port for each query, so
/// a new source displaces the one that has been quiet for longest.
pub const MAX_FLOWS: usize = 1024;

#[derive(Serialize, Deserialize)]
pub(super) struct Flow {
    ends: Ends,
    socket: AsyncSocket,
    /// Frames from the worker that are not yet passed on.
    received: RefCell<Plaintext>,
    used_at: Cell<Time>,
}

impl Flow {
    /// Linux takes a frame of this size whole or not at all.
    fn send(&self, header: Header, payload: &[u8]) -> bool {
        let header = header.encode();
        let frame = [&header[..], payload].map(IoSlice::new);
        self.socket.get().send_vectored_with_flags(&frame, libc::MSG_NOSIGNAL).is_ok()
    }

    fn end(&self) {
        self.send(Header::END, &[]);
        let _ = self.socket.get().shutdown(Shutdown::Both);
    }
}

pub(super) struct Flows {
    entrance: Entrance,
    listener: UdpListener,
    idle_timeout: Duration,
    open: RefCell<HashMap<Ends, Rc<Flow>>>,
    scratch: RefCell<Vec<u8>>,
}

impl Flows {
    pub fn start(
        entrance: Entrance,
        listener: AsyncSocket,
        idle_timeout: Duration,
        saved: Vec<Rc<Flow>>,
    ) -> Rc<Self> {
        let (listener, scratch) =
            (UdpListener(listener), vec![0; HEADER_LEN + MAX_DATAGRAM].into());
        let flows =
            Rc::new(Self { entrance, listener, idle_timeout, open: RefCell::default(), scratch });
        saved.into_iter().for_each(|flow| flows.add(flow));
        let own = flows.clone();
        tokio::task::spawn_local(async move { own.entrance.while_open(own.listen()).await });
        flows
    }

    pub fn save(&self) -> Vec<Rc<Flow>> {
        self.open.borrow().values().cloned().collect()
    }

    async fn listen(self: &Rc<Self>) {
        // One byte over, so that a datagram that is too large shows.
        let mut buffer = vec![0; MAX_DATAGRAM + 1];
        loop {
            match self.listener.receive(&mut buffer).await {
                Ok((len, ends)) => {
                    if let Err(why) = self.pass(ends, &buffer[..len]) {
                        self.entrance
                            .forward
                            .report(format!("dropped a datagram from {}: {why}", ends.source));
                    }
                    wipe(&mut buffer[..len]);
                }
                Err(error) => {
                    self.entrance.forward.report(format!("cannot receive: {error}"));
                    sleep(RETRY_PAUSE).await;
                }
            }
        }
    }

    fn pass(self: &Rc<Self>, ends: Ends, datagram: &[u8]) -> io::Result<()> {
        let header = Header::datagram(0, datagram.len()).map_err(io::Error::other)?;
        if let Some(flow) = self.open.borrow().get(&ends) {
            flow.used_at.set(now());
            return flow
                .send(header, datagram)
                .then_some(())
                .ok_or(io::Error::other("its connection is behind"));
        }
        self.make_room();
        let (near, far) = Socket::pair(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
        if self.entrance.has_room_for(&far) {
            let (socket, used_at) = (AsyncSocket::new(near)?, now().into());
            let flow = Rc::new(Flow { ends, socket, received: RefCell::default(), used_at });
            // Before the call, so that it travels in the first packet.
            flow.send(header, datagram);
            self.entrance.call(far, self.entrance.to.clone());
            self.add(flow);
        }
        Ok(())
    }

    fn make_room(&self) {
        let mut open = self.open.borrow_mut();
        if open.len() >= MAX_FLOWS {
            let stalest = open.values().min_by_key(|flow| flow.used_at.get()).map(|flow| flow.ends);
            stalest.and_then(|ends| open.remove(&ends)).inspect(|flow| flow.end());
        }
    }

    fn add(self: &Rc<Self>, flow: Rc<Flow>) {
        self.open.borrow_mut().insert(flow.ends, flow.clone());
        let flows = self.clone();
        tokio::task::spawn_local(async move {
            flows.entrance.while_open(flows.answer(&flow)).await;
            flow.end();
            let mut open = flows.open.borrow_mut();
            if open.get(&flow.ends).is_some_and(|held| Rc::ptr_eq(held, &flow)) {
                open.remove(&flow.ends);
            }
        });
    }

    /// Ends with the connection, or when that has been idle for too long.
    async fn answer(&self, flow: &Flow) {
        let read = |mut socket: &Socket| {
            let scratch = &mut *self.scratch.borrow_mut();
            let len = socket.read(scratch)?;
            flow.received.borrow_mut().push(&scratch[..len]);
            wipe(&mut scratch[..len]);
            Ok(len)
        };
        while let left = (flow.used_at.get() + self.idle_timeout) - now()
            && !left.is_zero()
        {
            match timeout(left, flow.socket.read_with(read)).await {
                Ok(Ok(1..)) if self.pass_back(flow) => flow.used_at.set(now()),
                Ok(_) => return,
                Err(_) => {}
            }
        }
    }

    /// False at the end of the connection.
    fn pass_back(&self, flow: &Flow) -> bool {
        let received = &mut *flow.received.borrow_mut();
        let mut rest = received.bytes();
        while let Some((header, after)) = rest.split_first_chunk() {
            let len = match Header::parse(*header) {
                Ok(Header { kind: Kind::Datagram, len, .. }) => len,
                Ok(Header { kind: Kind::Message, .. }) => {
                    let why =
                        "the peer sent a stream where datagrams belong; use udp: at both ends";
                    self.entrance.forward.report(why);
                    return false;
                }
                _ => return false,
            };
            let Some((payload, after)) = after.split_at_checked(len) else { break };
            if let Err(error) = self.listener.try_answer(flow.ends, payload) {
                self.entrance
                    .forward
                    .report(format!("cannot answer {}: {error}", flow.ends.source));
            }
            rest = after;
        }
        received.consume(received.bytes().len() - rest.len());
        true
    }
}
