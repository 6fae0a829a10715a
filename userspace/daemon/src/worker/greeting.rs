//! From a new socket on the API to a request. CONNECT and ACCEPT stay with the workers, which spares
//! each connection two changes of thread.

use super::Grounds;
use super::session::Session;
use super::shares::{FEW_GREETINGS, move_down, out_of_descriptors};
use super::{FIRST_SLOT_TOKEN, Slot, Worker};
use crate::address::{Host, HostAddress};
use crate::request::{Connect, Mode, Request};
use crate::shared::{Caller, Errand, Mail, Plaintext, Route, Wish, overloaded, refusal_for, say};
use minimalt_client::{Code, MAX_LINE, Refusal};
use minimalt_proto::{ConnectionKey, Holder, Identity, Time};
use mio::unix::SourceFd;
use mio::{Interest, Token};
use nix::sys::socket::{getsockopt, sockopt};
use socket2::Socket;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read};
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;
use tokio::sync::mpsc::error::TrySendError;

/// Few, so that the server can start on these while the next are taken.
const ACCEPTS_PER_TURN: usize = 8;
const MAX_GREETINGS: usize = 4096;
const GREETING_TIMEOUT: Duration = Duration::from_secs(60);

/// An accept that finds nobody costs nearly as much as one that does. So while callers come singly,
/// each one's request leaves before the worker looks for another.
#[derive(Default)]
pub(super) struct Pace {
    /// Since the listener was last found empty.
    admitted: usize,
    comes_singly: bool,
}

impl Pace {
    pub fn allowance(&self) -> usize {
        if self.comes_singly && self.admitted == 0 { 1 } else { ACCEPTS_PER_TURN }
    }

    pub fn on_accept(&mut self, found: bool) {
        if found {
            self.admitted += 1;
        } else if self.admitted > 0 {
            self.comes_singly = std::mem::take(&mut self.admitted) == 1;
        }
    }
}

/// The API's listening socket.
pub struct Door {
    listener: Socket,
    /// Given up for a moment when descriptors run out, so that a caller can be told why.
    spare: Option<Socket>,
    readable: bool,
    /// The slots of each uid's unfinished lines, the oldest first.
    greetings: BTreeMap<u32, BTreeSet<(Time, usize)>>,
    pace: Pace,
}

impl Door {
    pub fn new(listener: Socket) -> Self {
        Self {
            spare: listener.try_clone().ok(),
            listener,
            readable: true,
            greetings: BTreeMap::new(),
            pace: Pace::default(),
        }
    }

    pub(super) fn on_ready(&mut self) {
        self.readable = true;
    }

    fn has_spare_lines(&self) -> bool {
        self.greetings.values().any(|own| own.len() > FEW_GREETINGS)
    }

    fn accept(&self) -> io::Result<Socket> {
        self.listener.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC).map(|(socket, _)| socket)
    }

    fn next(&mut self) -> Option<Socket> {
        let accepted = self.readable.then(|| self.accept())?;
        self.pace.on_accept(accepted.is_ok());
        let error = match accepted {
            Ok(socket) => return Some(socket),
            Err(error) => error,
        };
        self.readable = false;
        if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) {
            self.spare = None;
            let refusal = out_of_descriptors();
            self.readable = self.accept().map(|socket| say(&socket, &refusal.to_line())).is_ok();
            self.spare = self.listener.try_clone().ok();
        }
        None
    }
}

impl AsRawFd for Door {
    fn as_raw_fd(&self) -> RawFd {
        self.listener.as_raw_fd()
    }
}

/// A socket whose line is not yet whole.
pub(super) struct Greeting {
    socket: Socket,
    uid: u32,
    partial: Vec<u8>,
    expires: Time,
}

impl Worker {
    /// True if more may be waiting.
    pub(super) fn admit_callers(&mut self) -> bool {
        for _ in 0..self.door.as_ref().map_or(0, |door| door.pace.allowance()) {
            let Some(socket) = self.door.as_mut().and_then(Door::next) else { break };
            let Ok(credentials) = getsockopt(&socket, sockopt::PeerCredentials) else { continue };
            self.greet(Greeting {
                socket,
                uid: credentials.uid(),
                partial: Vec::new(),
                expires: self.now + GREETING_TIMEOUT,
            });
        }
        self.door.as_ref().is_some_and(|door| door.readable)
    }

    fn take_greeting(&mut self, slot: usize) -> Greeting {
        let Slot::Greeting(greeting) = self.slots.remove(slot) else {
            unreachable!("the caller looked")
        };
        if let Some(door) = &mut self.door {
            door.greetings.entry(greeting.uid).or_default().remove(&(greeting.expires, slot));
            door.greetings.retain(|_, own| !own.is_empty());
            self.shared.descriptors.set_has_spare_lines(door.has_spare_lines());
        }
        // It cannot fail for a socket that is registered.
        let _ = self.poll.registry().deregister(&mut SourceFd(&greeting.socket.as_raw_fd()));
        greeting
    }

    pub(super) fn continue_greeting(&mut self, slot: usize) {
        if let Some(Slot::Greeting(_)) = self.slots.get(slot) {
            let greeting = self.take_greeting(slot);
            self.greet(greeting);
        }
    }

    /// Refuses the oldest unfinished line of the uid that has most, if it has more than `allowed`.
    pub(super) fn drop_greeting(&mut self, allowed: usize) -> bool {
        let most =
            self.door.iter().flat_map(|door| door.greetings.values()).max_by_key(|own| own.len());
        let Some(&(_, slot)) = most.filter(|own| own.len() > allowed).and_then(BTreeSet::first)
        else {
            return false;
        };
        say(&self.take_greeting(slot).socket, &overloaded().to_line());
        true
    }

    /// Keeps a socket until more of its line comes.
    fn park(&mut self, mut greeting: Greeting) {
        let parked: usize =
            self.door.iter().flat_map(|door| door.greetings.values()).map(BTreeSet::len).sum();
        if (parked >= MAX_GREETINGS || self.shares.is_in_reserve(&mut greeting.socket))
            && self.drop_greeting(1)
        {
            move_down(&mut greeting.socket);
        }
        let (slot, socket) = (self.slots.vacant_key(), &mut SourceFd(&greeting.socket.as_raw_fd()));
        let mut watch = || {
            self.poll.registry().register(
                socket,
                Token(FIRST_SLOT_TOKEN + slot),
                Interest::READABLE,
            )
        };
        let Some(door) = self.door.as_mut().filter(|_| parked <= MAX_GREETINGS && watch().is_ok())
        else {
            say(&greeting.socket, &overloaded().to_line());
            return;
        };
        door.greetings.entry(greeting.uid).or_default().insert((greeting.expires, slot));
        self.shared.descriptors.set_has_spare_lines(door.has_spare_lines());
        self.slots.insert(Slot::Greeting(greeting));
    }

    pub(super) fn expire_greetings(&mut self) {
        // In case an accept failed for want of memory, and its readiness was lost.
        let Some(door) = &mut self.door else { return };
        door.on_ready();
        if door.greetings.is_empty() {
            return;
        }
        let expired = |(slot, held): (usize, &Slot)| {
            matches!(held, Slot::Greeting(g) if self.now >= g.expires).then_some(slot)
        };
        for slot in self.slots.iter().filter_map(expired).collect::<Vec<_>>() {
            say(
                &self.take_greeting(slot).socket,
                &Code::Timeout.because("no whole line came within a minute").to_line(),
            );
        }
    }

    fn greet(&mut self, mut greeting: Greeting) {
        let (buffer, held) = (self.scratch.take(2 * MAX_LINE), greeting.partial.len());
        buffer[..held].copy_from_slice(&greeting.partial);
        let read = (&greeting.socket).read(&mut buffer[held..]);
        let bytes = &buffer[..held + read.as_ref().map_or(0, |len| *len)];
        let refusal = match (bytes.iter().take(MAX_LINE).position(|byte| *byte == b'\n'), read) {
            (Some(end), _) => {
                let (request, early) =
                    (Request::parse(&bytes[..end]), Plaintext(bytes[end + 1..].into()));
                return self.on_line(greeting, request, early);
            }
            _ if bytes.len() >= MAX_LINE => {
                Code::BadRequest.because(format!("the line is longer than {MAX_LINE} bytes"))
            }
            (None, Ok(0)) => Code::BadRequest.because("the line has no newline at its end"),
            (None, Err(error)) if error.kind() != io::ErrorKind::WouldBlock => return,
            (None, _) => {
                greeting.partial = bytes.to_vec();
                return self.park(greeting);
            }
        };
        say(&greeting.socket, &refusal.to_line());
    }

    fn on_line(
        &mut self,
        Greeting { mut socket, uid, .. }: Greeting,
        request: Result<Request, Refusal>,
        early: Plaintext,
    ) {
        let is_shut_out = self.shares.is_for_admins(&mut socket) && !self.policy.is_admin(uid);
        let caller = Caller { socket, uid, mode: Mode::RAW, early, via: None };
        match request {
            Err(refusal) => caller.refuse(&refusal),
            Ok(_) if is_shut_out => caller.refuse(&out_of_descriptors()),
            Ok(Request::Connect(line)) => {
                self.on_connect_line(Caller { mode: line.mode, ..caller }, &line)
            }
            Ok(Request::Accept { service, mode }) => {
                self.on_accept_line(Caller { mode, ..caller }, service)
            }
            Ok(Request::Control(order)) => self.ask_control(Errand::Order(caller, order)),
        }
    }

    fn ask_control(&self, errand: Errand) {
        if let Err(TrySendError::Full(Errand::Order(caller, _) | Errand::Resolve(caller, ..))) =
            self.shared.control.try_send(errand)
        {
            caller.refuse(&overloaded());
        }
    }

    pub(super) fn on_connect_line(&mut self, caller: Caller, line: &Connect) {
        let policy = &self.policy;
        let found = policy.host(&line.host).and_then(|(host, alias_user)| {
            let user = line.user.as_deref().or(alias_user);
            Ok((host, user.map(|name| policy.user_key(name, caller.uid)).transpose()?))
        });
        let (host, user) = match found {
            Ok(found) => found,
            Err(refusal) => return caller.refuse(&refusal),
        };
        let Connect { service, own_tunnel, .. } = *line;
        let wish = Wish { service, user, own_tunnel };
        let route = match &host {
            Host::Keyed(HostAddress::Numeric(target)) => Some(Route::Bare(target.clone())),
            Host::Keyed(HostAddress::Named(_)) => None,
            Host::Certified(name) => self.shared.names.fresh(name, self.now).map(Route::Certified),
        };
        let Some(route) = route else {
            return self.ask_control(Errand::Resolve(caller, host, wish));
        };
        self.next_worker = (self.next_worker + 1) % self.shared.mailboxes.len();
        let worker =
            if own_tunnel { self.next_worker } else { self.shared.mailbox_for(route.target()) };
        self.connect_at(worker, caller, route, wish);
    }

    fn connect_at(&mut self, worker: usize, caller: Caller, route: Route, wish: Wish) {
        if let Err(mail) = self.pass(worker, Mail::Connect(caller, route, wish))
            && let Mail::Connect(caller, ..) = *mail
        {
            caller.refuse(&overloaded());
        }
    }

    pub(super) fn dial(&mut self, route: &Route, wish: Wish) -> Result<ConnectionKey, Refusal> {
        let (target, Wish { service, user, own_tunnel }) = (route.target().clone(), wish);
        if self.policy.is_revoked(&target.identity) {
            return Err(
                Code::Untrusted.because(format!("the host's key {} is revoked", target.identity))
            );
        }
        if let Route::Certified(known) = route
            && self.now < known.usable_until
        {
            self.endpoint.learn_record(&target, &known.ephemeral, known.usable_until - self.now);
        }
        // Those who have filled the shared tunnel must not keep others out.
        let own_tunnel = own_tunnel || self.endpoint.is_shared_tunnel_full(&target);
        self.endpoint
            .connect(minimalt_proto::Request { target, service, user, own_tunnel })
            .map_err(refusal_for)
    }

    pub(super) fn connect(&mut self, mut caller: Caller, route: Route, wish: Wish) {
        // The tunnel may have moved while this was in the mail.
        let home = self.shared.mailbox_for(route.target());
        if home != self.index && !wish.own_tunnel {
            return self.connect_at(home, caller, route, wish);
        }
        let (server, user) = (route.target().identity, wish.user.as_deref().map(Identity::of));
        // A reload may have come while the host was being found.
        if user.is_some_and(|user| !self.policy.may_call_as(&user, caller.uid)) {
            return caller.refuse(&Code::Denied.because("this user's key may no longer be used"));
        }
        let name = if let Route::Certified(known) = &route { Some(known.clone()) } else { None };
        if caller.via.as_ref().is_some_and(|via| via.reports.is_closed()) {
            return;
        }
        let grounds = Grounds::Calling { uid: caller.uid, user, name };
        let claimant = Holder::local(caller.uid).calling(user.as_ref(), &wish.service);
        match self
            .make_room(&mut caller.socket, claimant, true)
            .and_then(|()| self.dial(&route, wish))
        {
            Ok(connection) => {
                self.add_session(Session::calling(caller, connection, server, grounds).of(claimant))
            }
            Err(refusal) => caller.refuse(&refusal),
        }
    }
}
