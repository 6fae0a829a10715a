//! From a peer's new connection to a service.

use super::session::Session;
use super::{ConnectionOwner, Grounds, Worker, proxy};
use crate::address::StreamAddress;
use crate::services::Queued;
use crate::services::WARM;
use crate::shared::{Caller, Mail, overloaded, say};
use minimalt_proto::{
    ConnectionKey, Failure, Holder, Incoming, RateLimiter, ResetCode, ServiceName,
};
use socket2::{SockAddr, Socket, Type};
use std::io;
use std::time::Duration;

const LOG_BUDGET: RateLimiter = RateLimiter::per_second(20, 200);

fn claimant(Incoming { peer, user, service, .. }: &Incoming) -> Holder {
    Holder::remote(peer.ip()).calling(user.as_ref(), service)
}

/// `admit` may refuse the socket before the target hears of it.
fn dial(target: &StreamAddress, admit: impl FnOnce(&mut Socket) -> bool) -> io::Result<Socket> {
    let address = match target {
        StreamAddress::Tcp(address) | StreamAddress::Udp(address) => SockAddr::from(*address),
        StreamAddress::Unix(path) => SockAddr::unix(path)?,
    };
    let kind = if matches!(target, StreamAddress::Udp(_)) { Type::DGRAM } else { Type::STREAM };
    let mut socket = Socket::new(address.domain(), kind.nonblocking(), None)?;
    if !admit(&mut socket) {
        return Err(io::Error::from_raw_os_error(libc::EMFILE));
    }
    if matches!(target, StreamAddress::Tcp(_)) {
        socket.set_tcp_nodelay(true)?;
        // Until both ends are clean, any close is a RST, even that of a daemon that is killed.
        socket.set_linger(Some(Duration::ZERO))?;
    }
    match socket.connect(&address) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}

impl Worker {
    pub(super) fn may_log(&mut self) -> bool {
        LOG_BUDGET.take(&mut self.log_repaid_at, self.now)
    }

    pub(super) fn on_incoming(&mut self, incoming: Incoming) {
        let verdict = self.route(incoming);
        if let Err(code) = verdict {
            self.refuse(incoming.connection, code);
        }
        // The daemons' own calls come every few seconds, and would drown all else.
        let is_routine = match verdict {
            Ok(()) => incoming.service.as_str() == minimalt_directory::SERVICE,
            Err(_) => incoming.service.as_str() == WARM,
        };
        if !is_routine && self.may_log() {
            let Incoming { service, peer, user, .. } = incoming;
            let configured = self.policy.services.get(&service);
            let label = user.and_then(|user| configured?.allow.label(&user));
            let user = user.map(tracing::field::display);
            match verdict {
                Ok(()) => tracing::info!(%service, %peer, user, label, "admitted"),
                Err(code) => {
                    tracing::info!(%service, %peer, user, label, "refused: {}", Failure::Refused(code))
                }
            }
        }
    }

    fn route(&mut self, incoming: Incoming) -> Result<(), ResetCode> {
        if self.endpoint.status(incoming.connection).failure.is_some() {
            return Err(ResetCode::Aborted);
        }
        let Incoming { connection, service: name, user, .. } = incoming;
        self.policy.admits(&name, user.as_ref())?;
        if name.as_str() == minimalt_directory::SERVICE && self.policy.naming.is_directory {
            self.take_call(&incoming);
            return Ok(());
        }
        let policy = self.policy.clone();
        let configured = policy.services.get(&name);
        if let Some(service) = configured
            && let Some(target) = &service.to
        {
            let admit = |socket: &mut _| self.make_room(socket, claimant(&incoming), false).is_ok();
            let socket = dial(target, admit).map_err(|error| match error.raw_os_error() {
                Some(libc::EAGAIN | libc::EMFILE | libc::ENFILE | libc::EADDRNOTAVAIL) => {
                    ResetCode::Busy
                }
                _ => ResetCode::ServiceDown,
            })?;
            let header =
                if service.proxy_protocol { proxy::header(&incoming, target) } else { Vec::new() };
            let grounds = Grounds::Serving { service: name, user, uids: None };
            let mut session = match target {
                StreamAddress::Udp(_) => Session::relaying(socket, connection, grounds),
                _ => Session::dialling(socket, connection, grounds, header),
            };
            session.max_delay = service.max_delay;
            session.is_unix = matches!(target, StreamAddress::Unix(_));
            self.add_session(session.of(claimant(&incoming)));
            return Ok(());
        }
        loop {
            match self.shared.offers.on_incoming(&self.policy, self.index, &incoming)? {
                (uid, Some(caller)) => {
                    if self.hand_over(caller, &incoming, uid) {
                        return Ok(());
                    }
                }
                (uid, None) => {
                    self.holders.insert(connection, ConnectionOwner::Backlog(incoming, uid));
                    return Ok(());
                }
            }
        }
    }

    /// False if the application that sent this ACCEPT has gone.
    fn hand_over(&mut self, caller: Caller, incoming: &Incoming, offered_by: u32) -> bool {
        let Incoming { connection, session, peer, user, service } = *incoming;
        let grounds = Grounds::Serving { service, user, uids: Some((offered_by, caller.uid)) };
        let user = user.map_or_else(|| "-".into(), |user| user.to_string());
        let alive = say(&caller.socket, &format!("OK user={user} session={session} peer={peer}\n"));
        if alive {
            self.endpoint.accept(connection);
            self.add_session(
                Session::answering(caller, connection, grounds).of(claimant(incoming)),
            );
        }
        alive
    }

    fn refuse(&mut self, connection: ConnectionKey, code: ResetCode) {
        self.endpoint.reset(connection, code);
        self.release(connection);
    }

    fn in_backlog(&self, connection: ConnectionKey) -> Option<(Incoming, u32)> {
        match self.holders.get(connection)? {
            ConnectionOwner::Backlog(incoming, uid) => Some((*incoming, *uid)),
            ConnectionOwner::Slot(_) | ConnectionOwner::Call => None,
        }
    }

    pub(super) fn on_accept_line(&mut self, caller: Caller, service: ServiceName) {
        if let Some((caller, queued)) = self.shared.offers.on_accept(&self.policy, &service, caller)
            && let Err(mail) =
                self.pass(queued.worker, Mail::Accept(caller, service, queued.connection))
            && let Mail::Accept(caller, ..) = *mail
        {
            // The connection is refused as busy when its wait runs out.
            caller.refuse(&overloaded());
        }
    }

    pub(super) fn accept_from_backlog(
        &mut self,
        caller: Caller,
        service: ServiceName,
        connection: ConnectionKey,
    ) {
        // News of its failure may still be waiting among the events.
        let is_alive = |_: &_| self.endpoint.status(connection).failure.is_none();
        let Some((incoming, uid)) = self.in_backlog(connection).filter(is_alive) else {
            return self.on_accept_line(caller, service);
        };
        if !self.hand_over(caller, &incoming, uid)
            && let Err(code) = self.route(incoming)
        {
            self.refuse(connection, code);
        }
    }

    pub(super) fn on_backlog_changed(&mut self, Incoming { connection, service, .. }: Incoming) {
        if self.endpoint.status(connection).failure.is_some() {
            self.shared.offers.forget(&service, Queued { worker: self.index, connection });
            self.release(connection);
        }
    }

    pub(super) fn on_withdrawn(&mut self, connection: ConnectionKey) {
        if self.in_backlog(connection).is_some() {
            self.refuse(connection, ResetCode::NoSuchService);
        }
    }
}
