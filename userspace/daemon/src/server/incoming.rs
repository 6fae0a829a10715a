//! From a peer's new connection to a service.

use super::{ApiServer, Command, Core};
use crate::authorization::Authorization;
use crate::caller::{Caller, send_line};
use crate::config::StreamAddress;
use crate::offers::Queued;
use crate::session::Session;
use minimalt_directory::{SERVICE, WARM};
use minimalt_proto::{ConnectionKey, Failure, Holder, Incoming, ResetCode, ServiceName};
use minimalt_rpc::Fields;
use socket2::{SockAddr, Socket, Type};
use std::io;
use std::time::Duration;

fn holder(Incoming { peer, user, service, .. }: &Incoming) -> Holder {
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

impl ApiServer {
    pub(super) fn admit_incoming(&mut self, core: &mut Core, incoming: Incoming) {
        let Incoming { connection, service, peer, user, .. } = incoming;
        let verdict =
            self.route(core, incoming).inspect_err(|code| core.endpoint.refuse(connection, *code));
        // The daemons' own calls come every few seconds, and would fill the log.
        let is_routine = service.as_str() == if verdict.is_ok() { SERVICE } else { WARM };
        if !is_routine && core.may_log() {
            let label =
                user.and_then(|user| self.policy.services.get(&service)?.allow.label(&user));
            let user = user.map(tracing::field::display);
            match verdict.map_err(Failure::Refused) {
                Ok(()) => tracing::info!(%service, %peer, user, label, "admitted"),
                Err(why) => tracing::info!(%service, %peer, user, label, "refused: {why}"),
            }
        }
    }

    fn route(&mut self, core: &mut Core, incoming: Incoming) -> Result<(), ResetCode> {
        let (Incoming { connection, service: name, user, .. }, policy) =
            (incoming, self.policy.clone());
        if core.endpoint.status(connection).failure.is_some() {
            return Err(ResetCode::Aborted);
        }
        policy.admits(&name, user.as_ref())?;
        if name.as_str() == SERVICE && policy.directory.is_some() {
            self.accept_question(core, &incoming);
            return Ok(());
        }
        if let Some(service) = policy.services.get(&name)
            && let Some(target) = &service.to
        {
            let holder = holder(&incoming);
            let admit = |socket: &mut _| self.admit_socket(core, socket, holder).is_ok();
            let socket = dial(target, admit).map_err(|error| match error.raw_os_error() {
                Some(libc::EAGAIN | libc::EMFILE | libc::ENFILE | libc::EADDRNOTAVAIL) => {
                    ResetCode::Busy
                }
                _ => ResetCode::ServiceDown,
            })?;
            self.add_session(
                core,
                connection,
                Session::for_target(socket, target, service, &incoming, holder),
            );
            return Ok(());
        }
        loop {
            let (uid, caller) = self.shared.offers.on_incoming(&policy, core.index, &incoming)?;
            let Some(caller) = caller else {
                self.backlog.insert(connection, (incoming, uid));
                return Ok(());
            };
            if self.hand_over(core, caller, &incoming, uid) {
                return Ok(());
            }
        }
    }

    /// False if the application that sent this ACCEPT has gone.
    fn hand_over(
        &mut self,
        core: &mut Core,
        caller: Caller,
        incoming: &Incoming,
        offered_by: u32,
    ) -> bool {
        let Incoming { connection, session, peer, user, service } = *incoming;
        let is_alive = send_line(&caller.socket, &Fields::accepted(user, session, peer).to_line());
        if is_alive {
            core.endpoint.accept(connection);
            let authorization =
                Authorization::Serving { service, user, uids: Some((offered_by, caller.uid)) };
            self.add_session(
                core,
                connection,
                Session::for_caller(caller, None, authorization, holder(incoming)),
            );
        }
        is_alive
    }

    /// If the worker that has the connection is overloaded, that is refused when its wait runs out.
    pub(super) fn on_accept(&mut self, core: &mut Core, caller: Caller, service: ServiceName) {
        if let Some((caller, queued)) = self.shared.offers.on_accept(&self.policy, &service, caller)
        {
            self.pass(core, queued.worker, caller, |caller| {
                Command::Accept(caller, service, queued.connection)
            });
        }
    }

    pub(super) fn accept_from_backlog(
        &mut self,
        core: &mut Core,
        caller: Caller,
        service: ServiceName,
        key: ConnectionKey,
    ) {
        // News of its failure may still be waiting among the events.
        self.on_backlog_changed(core, key);
        let Some((incoming, uid)) = self.backlog.remove(&key) else {
            return self.on_accept(core, caller, service);
        };
        if !self.hand_over(core, caller, &incoming, uid)
            && let Err(code) = self.route(core, incoming)
        {
            core.endpoint.refuse(key, code);
        }
    }

    pub(super) fn on_backlog_changed(&mut self, core: &mut Core, connection: ConnectionKey) {
        if let Some((incoming, _)) = self.backlog.get(&connection)
            && core.endpoint.status(connection).failure.is_some()
        {
            self.shared.offers.forget(&incoming.service, Queued { worker: core.index, connection });
            self.backlog.remove(&connection);
            core.endpoint.release(connection);
        }
    }

    pub(super) fn on_withdrawn(&mut self, core: &mut Core, connection: ConnectionKey) {
        if self.backlog.remove(&connection).is_some() {
            core.endpoint.refuse(connection, ResetCode::NoSuchService);
        }
    }
}
