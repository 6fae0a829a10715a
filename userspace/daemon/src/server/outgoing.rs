//! From a local caller's request to a connection. CONNECT and ACCEPT stay with the workers, which
//! spares each connection two changes of thread.

use super::{ApiServer, Command, Core};
use crate::authorization::Authorization;
use crate::caller::{Caller, ConnectOptions};
use crate::descriptors::out_of_descriptors;
use crate::session::Session;
use crate::shared::ControlRequest;
use minimalt_api::{Connect, Request};
use minimalt_directory::Route;
use minimalt_io::handover::Shared;
use minimalt_proto::{Holder, Identity};
use minimalt_rpc::{Code, Refusal};
use minimalt_runtime::engine::parse_service;

impl ApiServer {
    pub(super) fn on_request(&mut self, core: &mut Core, mut caller: Caller, request: Request) {
        if self.pressure.limit.stays_in_admin_reserve(&mut caller.socket)
            && !self.policy.is_admin(caller.uid)
        {
            return caller.refuse(&out_of_descriptors());
        }
        match request {
            Request::Connect(to) => self.on_connect(core, Caller { mode: to.mode, ..caller }, &to),
            Request::Accept { service, mode } => match parse_service(&service) {
                Ok(service) => self.on_accept(core, Caller { mode, ..caller }, service),
                Err(refusal) => caller.refuse(&refusal),
            },
            Request::Command(command) => {
                self.ask_control(caller, |caller| ControlRequest::Command(caller, command))
            }
        }
    }

    fn ask_control(&self, caller: Caller, request: impl FnOnce(Caller) -> ControlRequest) {
        match self.shared.control.try_reserve() {
            Ok(room) => room.send(request(caller)),
            Err(_) => caller.refuse(&Refusal::overloaded()),
        }
    }

    pub(super) fn on_connect(&mut self, core: &mut Core, caller: Caller, to: &Connect) {
        let checked = parse_service(&to.service).and_then(|service| {
            let (host, alias_user) = self.policy.host(&to.host)?;
            let user = to
                .user
                .as_deref()
                .or(alias_user)
                .map(|name| self.policy.user_key(name, caller.uid));
            Ok((
                host,
                ConnectOptions { service, user: user.transpose()?, own_tunnel: to.own_tunnel },
            ))
        });
        let (host, options) = match checked {
            Ok(checked) => checked,
            Err(refusal) => return caller.refuse(&refusal),
        };
        let Some(route) = self.shared.resolver.cached(&host) else {
            return self
                .ask_control(caller, |caller| ControlRequest::Resolve(caller, host, options));
        };
        let worker = core.node.choose_worker(route.target(), options.own_tunnel);
        self.pass(core, worker, caller, |caller| Command::Connect(caller, route, options));
    }

    pub(super) fn connect(
        &mut self,
        core: &mut Core,
        mut caller: Caller,
        route: Route,
        options: ConnectOptions,
    ) {
        // The tunnel may have moved, the policy changed, or the forward ended, while this was queued.
        let home = core.node.choose_worker(route.target(), false);
        if home != core.index && !options.own_tunnel {
            return self
                .pass(core, home, caller, |caller| Command::Connect(caller, route, options));
        }
        let (server, user) = (route.target().identity, options.user.as_deref().map(Identity::of));
        if user.is_some_and(|user| !self.policy.may_call_as(&user, caller.uid)) {
            return caller.refuse(&Code::Denied.because("this user's key may no longer be used"));
        }
        if caller.via.as_ref().is_some_and(|forward| forward.has_ended()) {
            return;
        }
        let holder = Holder::local(caller.uid).calling(user.as_ref(), &options.service);
        let connected = (self.policy.names.trust.check_host(server))
            .and_then(|()| self.admit_socket(core, &mut caller.socket, holder))
            .and_then(|()| self.admit_call(core, holder))
            .and_then(|()| core.connect(&route, options.service, options.user, options.own_tunnel));
        let authorization = Authorization::Calling {
            uid: caller.uid,
            server,
            service: options.service,
            user,
            record: route.record().cloned().map(Shared),
        };
        match connected {
            Ok(key) => self.add_session(
                core,
                key,
                Session::for_caller(caller, Some(server), authorization, holder),
            ),
            Err(refusal) => caller.refuse(&refusal),
        }
    }
}
