//! The API's listening socket, and the callers whose line is not yet whole.

use super::acceptor::BatchedListener;
use super::{Core, tokens};
use crate::caller::{Caller, send_line};
use crate::descriptors::{DescriptorLimit, out_of_descriptors, renumber};
use crate::session::Scratch;
use foldhash::HashMap;
use minimalt_api::{Mode, Request};
use minimalt_proto::Time;
use minimalt_rpc::{Code, MAX_LINE, Refusal};
use mio::Registry;
use nix::sys::socket::{getsockopt, sockopt};
use serde::{Deserialize, Serialize};
use socket2::Socket;
use std::collections::BTreeSet;
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

const MAX_PENDING: usize = 4096;
/// A uid with no more pending requests than this is only slow.
pub(super) const FEW_PENDING: usize = 16;
const LINE_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) type PendingRequests = HashMap<RawFd, PendingRequest>;

#[derive(Serialize, Deserialize)]
pub(super) struct PendingRequest {
    #[serde(with = "minimalt_io::handover::descriptor")]
    socket: Socket,
    uid: u32,
    partial: Vec<u8>,
    expires: Time,
}

pub struct ApiListener {
    acceptor: BatchedListener,
    /// Closed for a moment when descriptors run out, so that a caller can be told why.
    spare: Option<Socket>,
    /// Only this process may call.
    is_private: bool,
    pending: PendingRequests,
    /// Each uid's, the oldest first.
    by_uid: HashMap<u32, BTreeSet<(Time, RawFd)>>,
    ready: Vec<RawFd>,
}

impl ApiListener {
    pub fn new(listener: Socket, is_private: bool, registry: &Registry) -> io::Result<Self> {
        tokens::watch(registry, &listener)?;
        Ok(Self {
            spare: listener.try_clone().ok(),
            acceptor: BatchedListener::new(listener),
            is_private,
            pending: HashMap::default(),
            by_uid: HashMap::default(),
            ready: Vec::new(),
        })
    }

    pub(super) fn pending(&self) -> &PendingRequests {
        &self.pending
    }

    /// Takes a predecessor's, whose descriptors had other numbers there.
    pub(super) fn restore(&mut self, registry: &Registry, saved: PendingRequests) {
        saved.into_values().for_each(|request| drop(self.watch(registry, request)));
    }

    pub(super) fn on_ready(&mut self, descriptor: RawFd) {
        self.acceptor.readable |= descriptor == self.acceptor.listener.as_raw_fd();
        self.ready.extend(self.pending.contains_key(&descriptor).then_some(descriptor));
    }

    pub(super) fn begin_turn(&mut self) {
        self.acceptor.begin_turn();
    }

    pub(super) fn has_work(&self) -> bool {
        self.acceptor.readable
    }

    pub(super) fn has_excess_requests(&self) -> bool {
        self.by_uid.values().any(|own| own.len() > FEW_PENDING)
    }

    /// The next whole request of this turn.
    pub(super) fn next(
        &mut self,
        core: &Core,
        limit: DescriptorLimit,
        scratch: &mut Scratch,
    ) -> Option<(Caller, Request)> {
        loop {
            let request = match self.ready.pop() {
                Some(descriptor) => self.take(&core.registry, descriptor),
                None => {
                    self.acceptor.next().map(|accepted| self.on_accepted(accepted, core.now))?
                }
            };
            let Some(mut request) = request else { continue };
            match read_line(&mut request, scratch) {
                Ok(Some((line, early))) => {
                    let PendingRequest { socket, uid, .. } = request;
                    return Some((
                        Caller {
                            socket,
                            uid,
                            mode: Mode::default(),
                            early: early.into(),
                            via: None,
                        },
                        line,
                    ));
                }
                Ok(None) => self.park(&core.registry, limit, request),
                Err(refusal) => _ = send_line(&request.socket, &refusal.to_line()),
            }
        }
    }

    fn on_accepted(&mut self, accepted: io::Result<Socket>, now: Time) -> Option<PendingRequest> {
        if accepted
            .as_ref()
            .is_err_and(|error| matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)))
        {
            self.spare = None;
            let refuse = |(socket, _)| send_line(&socket, &out_of_descriptors().to_line());
            self.acceptor.readable = self.acceptor.listener.accept().map(refuse).is_ok();
            self.spare = self.acceptor.listener.try_clone().ok();
        }
        let socket = accepted.ok()?;
        let peer = getsockopt(&socket, sockopt::PeerCredentials).ok()?;
        let request = PendingRequest {
            socket,
            uid: peer.uid(),
            partial: Vec::new(),
            expires: now + LINE_TIMEOUT,
        };
        (!self.is_private || peer.pid() as u32 == std::process::id()).then_some(request)
    }

    /// Keeps a socket until more of its line comes.
    fn park(&mut self, registry: &Registry, limit: DescriptorLimit, mut request: PendingRequest) {
        let is_short =
            self.pending.len() >= MAX_PENDING || limit.stays_in_reserve(&mut request.socket);
        if is_short && self.evict(registry, 1) {
            renumber(&mut request.socket);
        }
        if let Err(refused) = self.watch(registry, request) {
            send_line(&refused.socket, &Refusal::overloaded().to_line());
        }
    }

    fn watch(
        &mut self,
        registry: &Registry,
        request: PendingRequest,
    ) -> Result<(), PendingRequest> {
        if self.pending.len() > MAX_PENDING || tokens::watch(registry, &request.socket).is_err() {
            return Err(request);
        }
        self.by_uid
            .entry(request.uid)
            .or_default()
            .insert((request.expires, request.socket.as_raw_fd()));
        self.pending.insert(request.socket.as_raw_fd(), request);
        Ok(())
    }

    fn take(&mut self, registry: &Registry, descriptor: RawFd) -> Option<PendingRequest> {
        let request = self.pending.remove(&descriptor)?;
        self.by_uid.entry(request.uid).or_default().remove(&(request.expires, descriptor));
        self.by_uid.retain(|_, own| !own.is_empty());
        tokens::unwatch(registry, &request.socket);
        Some(request)
    }

    fn refuse(&mut self, registry: &Registry, descriptor: RawFd, refusal: &Refusal) {
        self.take(registry, descriptor)
            .map(|request| send_line(&request.socket, &refusal.to_line()));
    }

    /// Refuses the oldest pending request of the uid that has most, if it has more than `allowed`.
    pub(super) fn evict(&mut self, registry: &Registry, allowed: usize) -> bool {
        let most =
            self.by_uid.values().max_by_key(|own| own.len()).filter(|own| own.len() > allowed);
        let Some(&(_, oldest)) = most.and_then(BTreeSet::first) else { return false };
        self.refuse(registry, oldest, &Refusal::overloaded());
        true
    }

    pub(super) fn close(self) {
        let line = Code::Busy.because("the daemon is stopping").to_line();
        self.pending.values().for_each(|request| _ = send_line(&request.socket, &line));
    }

    pub(super) fn maintain(&mut self, core: &Core) {
        // In case an accept failed for want of memory, and its readiness was lost.
        self.acceptor.readable = true;
        let expired = self.by_uid.values().flat_map(|own| own.range(..(core.now, 0)));
        for (_, descriptor) in expired.copied().collect::<Vec<_>>() {
            self.refuse(
                &core.registry,
                descriptor,
                &Code::Timeout.because("no whole line came within a minute"),
            );
        }
    }
}

/// The request and the bytes that followed it, once its line is whole.
fn read_line(
    request: &mut PendingRequest,
    scratch: &mut Scratch,
) -> Result<Option<(Request, Vec<u8>)>, Refusal> {
    let (buffer, held) = (scratch.take(2 * MAX_LINE), request.partial.len());
    buffer[..held].copy_from_slice(&request.partial);
    let read = (&request.socket).read(&mut buffer[held..]);
    let bytes = &buffer[..held + read.as_ref().map_or(0, |len| *len)];
    match (
        bytes.iter().take(MAX_LINE).position(|byte| *byte == b'\n'),
        read.map_err(|error| error.kind()),
    ) {
        (Some(end), _) => Ok(Some((Request::parse(&bytes[..end])?, bytes[end + 1..].into()))),
        _ if bytes.len() >= MAX_LINE => {
            Err(Code::BadRequest.because(format!("the line is longer than {MAX_LINE} bytes")))
        }
        (None, Ok(1..) | Err(ErrorKind::WouldBlock)) => {
            request.partial = bytes.to_vec();
            Ok(None)
        }
        (None, _) => Err(Code::BadRequest.because("the line has no newline at its end")),
    }
}
