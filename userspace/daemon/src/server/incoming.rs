//! From a peer's new connection to a service.

use super::journal::{Call, Outcome};
use super::{ApiServer, Command, Core};
use crate::authorization::Authorization;
use crate::caller::{Caller, send_line};
use crate::config::StreamAddress;
use crate::offers::Queued;
use crate::router::Router;
use crate::session::{SLOW_BACKEND, Session};
use crate::shared::ControlRequest;
use minimalt_directory::{Place, SERVICE, WARM};
use minimalt_proto::{ConnectionKey, Incoming, ResetCode, ServiceName};
use minimalt_rpc::{Code, Fields};
use minimalt_runtime::engine::{relay, site};
use socket2::{SockAddr, Socket, Type};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

/// A target's name, and what the control plane has found for it.
type Resolved = Option<(Place, Option<SocketAddr>)>;

enum Routed {
    Done,
    /// It comes back as a [`Command::Resolved`].
    AwaitsDns,
    TargetFailed(io::Error),
}

/// `admit` may refuse the socket before the target hears of it.
fn dial(
    target: &StreamAddress,
    address: Option<SocketAddr>,
    admit: impl FnOnce(&mut Socket) -> bool,
) -> io::Result<Socket> {
    let address = match target {
        StreamAddress::Unix(path) => SockAddr::unix(path)?,
        _ => address.ok_or_else(|| io::Error::other("its name does not resolve"))?.into(),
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
    pub(super) fn admit_incoming(
        &mut self,
        core: &mut Core,
        incoming: Incoming,
        resolved: Resolved,
    ) {
        let Incoming { connection, service, peer, user, .. } = incoming;
        let outcome = match self.route(core, incoming, resolved) {
            Ok(Routed::AwaitsDns) => return,
            Ok(Routed::Done) => Outcome::Admitted,
            Ok(Routed::TargetFailed(error)) => {
                let is_busy =
                    matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EADDRNOTAVAIL));
                core.endpoint.refuse(
                    connection,
                    if is_busy { ResetCode::Busy } else { ResetCode::ServiceDown },
                );
                Outcome::target_failed(&self.policy, &service, error)
            }
            Err(code) => {
                core.endpoint.refuse(connection, code);
                Outcome::Refused(code)
            }
        };
        // The daemons' own calls come every few seconds, and would fill the log.
        let routine = if matches!(outcome, Outcome::Admitted) { SERVICE } else { WARM };
        if service.as_str() != routine {
            self.record(core, Call { service, user, peer }, outcome);
        }
    }

    fn lend_port(&self, core: &mut Core, incoming: &Incoming) -> Result<(), ResetCode> {
        let host = incoming
            .user
            .filter(|host| self.policy.relays_for(host))
            .ok_or(ResetCode::NotAllowed)?;
        let settings = &self.policy.relay.as_ref().ok_or(ResetCode::NoSuchService)?.settings;
        let (link, on_datagram) = self.shared.relay.lend(settings, host).map_err(|error| {
            if core.may_log() {
                tracing::warn!("cannot lend {host} a port: {error}");
            }
            ResetCode::Busy
        })?;
        core.endpoint.accept(incoming.connection);
        core.attach_link(incoming.connection, link.clone(), on_datagram, None);
        // A reload may have reviewed the leases before this one was among them.
        if !self.shared.policy.load().relays_for(&host) {
            link.end(Code::Denied.because("it is no longer allowed"));
        }
        Ok(())
    }

    fn give_addresses(
        &self,
        core: &mut Core,
        incoming: &Incoming,
        router: &Arc<Router>,
    ) -> Result<(), ResetCode> {
        let host = incoming
            .user
            .filter(|host| self.policy.routes_for(host))
            .ok_or(ResetCode::NotAllowed)?;
        let (link, on_datagram) = router.serve(host).map_err(|reason| {
            if core.may_log() {
                tracing::warn!("this access router cannot take {host}: {}", reason.explain());
            }
            ResetCode::Busy
        })?;
        core.endpoint.accept(incoming.connection);
        core.attach_link(incoming.connection, link, on_datagram, None);
        // A reload may have reviewed the hosts before this one was among them.
        let policy = self.shared.policy.load();
        if !policy.routes_for(&host) {
            router.review(|host| policy.routes_for(host));
        }
        Ok(())
    }

    fn ask_dns(&self, core: &Core, incoming: Incoming, place: &Place) -> Result<Routed, ResetCode> {
        let permit =
            self.shared.target_permits.clone().try_acquire_owned().map_err(|_| ResetCode::Busy)?;
        let request =
            ControlRequest::Target { worker: core.index, incoming, place: place.clone(), permit };
        self.shared
            .control
            .try_send(request)
            .map(|()| Routed::AwaitsDns)
            .map_err(|_| ResetCode::Busy)
    }

    fn route(
        &mut self,
        core: &mut Core,
        incoming: Incoming,
        resolved: Resolved,
    ) -> Result<Routed, ResetCode> {
        let (Incoming { connection, service: name, user, .. }, policy) =
            (incoming, self.policy.clone());
        if core.endpoint.status(connection).failure.is_some() {
            return Err(ResetCode::Aborted);
        }
        policy.admits(&name, user.as_ref())?;
        if name.as_str() == SERVICE && policy.directory.is_some() {
            self.accept_question(core, &incoming);
            return Ok(Routed::Done);
        }
        if name.as_str() == relay::SERVICE && policy.relay.is_some() {
            return self.lend_port(core, &incoming).map(|()| Routed::Done);
        }
        if let Some(router) = self.shared.router.as_ref().filter(|_| name.as_str() == site::SERVICE)
        {
            return self.give_addresses(core, &incoming, router).map(|()| Routed::Done);
        }
        if let Some(service) = policy.services.get(&name)
            && let Some(target) = &service.to
        {
            let address = match (target.place(), resolved) {
                (None, _) => None,
                (Some(place), Some((asked, found))) if *place == asked => found,
                (Some(place), _) => match self.shared.targets.fresh(place, core.now) {
                    None => return self.ask_dns(core, incoming, place),
                    known => known,
                },
            };
            let holder = incoming.holder;
            let admit = |socket: &mut _| self.admit_socket(core, socket, holder).is_ok();
            let socket = match dial(target, address, admit) {
                Ok(socket) => socket,
                Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                    return Err(ResetCode::Busy);
                }
                Err(error) => return Ok(Routed::TargetFailed(error)),
            };
            self.add_session(
                core,
                connection,
                Session::for_target(socket, target, service, &incoming, holder),
            );
            return Ok(Routed::Done);
        }
        loop {
            let (uid, caller) = self.shared.offers.on_incoming(&policy, core.index, &incoming)?;
            let Some(caller) = caller else {
                self.backlog.insert(connection, (incoming, uid));
                return Ok(Routed::Done);
            };
            if self.hand_over(core, caller, &incoming, uid) {
                return Ok(Routed::Done);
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
        let Incoming { connection, session, peer, user, service, .. } = *incoming;
        let is_alive = send_line(&caller.socket, &Fields::accepted(user, session, peer).to_line());
        if is_alive {
            core.endpoint.accept(connection);
            let authorization =
                Authorization::Serving { service, user, uids: Some((offered_by, caller.uid)) };
            self.add_session(
                core,
                connection,
                Session::for_caller(caller, None, authorization, incoming.holder),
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
        if !self.hand_over(core, caller, &incoming, uid) {
            match self.route(core, incoming, None) {
                Ok(Routed::Done | Routed::AwaitsDns) => {}
                Ok(Routed::TargetFailed(_)) => core.endpoint.refuse(key, ResetCode::ServiceDown),
                Err(code) => core.endpoint.refuse(key, code),
            }
        }
    }

    pub(super) fn on_backlog_changed(&mut self, core: &mut Core, connection: ConnectionKey) {
        if let Some(&(Incoming { service, user, peer, .. }, _)) = self.backlog.get(&connection)
            && core.endpoint.status(connection).failure.is_some()
        {
            self.shared.offers.forget(&service, Queued { worker: core.index, connection });
            let age = core.endpoint.age(connection);
            if age >= SLOW_BACKEND {
                let why = format!("its program took no caller in {} s", age.as_secs());
                self.record(core, Call { service, user, peer }, Outcome::BackendFailed(why));
            }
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
