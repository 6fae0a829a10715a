//! Keeps this host's tunnel to each of its relays.

use super::SERVICE;
use crate::engine::relay_wire::{Message, Terms};
use crate::engine::tcp::Terminal;
use crate::engine::whereabouts::{Lent, RelayState};
use crate::engine::{Link, Node, OnDatagram, Sender};
use foldhash::HashMap;
use minimalt_directory::{Host, HostAddress, Place, Resolver};
use minimalt_proto::wire::address::is_remote;
use minimalt_proto::{Failure, ResetCode};
use minimalt_proto::{Path, Target, Via};
use minimalt_rpc::{Code, Refusal};
use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};

/// It also bounds how long callers are cut off when this host's NAT gives it another port.
const HELLO_EVERY: Duration = Duration::from_secs(3);
const NOT_SET_UP: [Failure; 2] =
    [Failure::Refused(ResetCode::NoSuchService), Failure::Refused(ResetCode::NotAllowed)];
const FIRST_RETRY: Duration = Duration::from_millis(250);
const LONGEST_RETRY: Duration = Duration::from_secs(4);
const NOT_YET: &str = "not reached yet";
const NO_ANSWER: &str = "no answer yet; check its key, address and port";

/// Dropping it ends them all.
#[derive(Default)]
pub(in crate::engine) struct RelayClients {
    tasks: JoinSet<()>,
    running: HashMap<HostAddress, AbortHandle>,
    next_number: u16,
    has_started: bool,
}

impl RelayClients {
    /// Starts and stops tasks to match the settings.
    pub fn update<C: Send + 'static>(&mut self, node: &Arc<Node<C>>, resolver: &Arc<Resolver>) {
        let wanted = &resolver.settings().relays;
        self.running
            .extract_if(|relay, _| !wanted.contains(relay))
            .for_each(|(_, task)| task.abort());
        while self.tasks.try_join_next().is_some() {}
        // A fleet may share one configuration with its relay.
        let wanted = wanted.iter().filter(|relay| Some(relay.identity()) != node.identity());
        // A predecessor's numbers are in its callers' paths.
        let mut inherited = match std::mem::replace(&mut self.has_started, true) {
            true => BTreeMap::new(),
            false => node.whereabouts.load().relays.clone(),
        };
        self.next_number = inherited.keys().copied().fold(self.next_number, u16::max);
        for relay in wanted {
            if self.running.contains_key(relay) {
                continue;
            }
            let kept = inherited.extract_if(.., |_, state| state.relay == relay.to_string()).next();
            self.next_number = self.next_number.wrapping_add(1);
            let number = kept.as_ref().map_or(self.next_number, |(number, _)| *number);
            let client = Client {
                number,
                relay: relay.clone(),
                node: node.clone(),
                resolver: resolver.clone(),
            };
            if kept.is_none() {
                client.report(Err(NOT_YET.into()));
            }
            self.running.insert(relay.clone(), self.tasks.spawn(client.run()));
        }
        for unwanted in inherited.keys() {
            node.change_whereabouts(|own| _ = own.relays.remove(unwanted));
        }
    }
}

struct Client<C: Send + 'static> {
    /// It stays the same from one tunnel to the next, so that callers' paths do.
    number: u16,
    relay: HostAddress,
    node: Arc<Node<C>>,
    resolver: Arc<Resolver>,
}

impl<C: Send + 'static> Drop for Client<C> {
    fn drop(&mut self) {
        let link = self.node.bridge.relays.write().remove(&self.number);
        link.into_iter().for_each(|link| link.end(Code::Denied.because("it is no longer used")));
        self.node.change_whereabouts(|own| _ = own.relays.remove(&self.number));
    }
}

impl<C: Send + 'static> Client<C> {
    fn report(&self, outcome: Result<Lent, String>) {
        let old = self.node.whereabouts.load().relays.get(&self.number).cloned();
        let relay = self.relay.to_string();
        let (old_lent, old_problem) =
            old.clone().map(|old| (old.lent, old.problem)).unwrap_or_default();
        match &outcome {
            Ok(lent)
                if old_problem.is_some()
                    || old_lent.as_ref().is_none_or(|old| old.place != lent.place) =>
            {
                tracing::info!("the relay {relay} lends this host {}", lent.place);
            }
            Err(why) if old.is_some() && old_problem.as_ref() != Some(why) => {
                tracing::warn!("the relay {relay}: {why}")
            }
            _ => {}
        }
        let state =
            RelayState { relay, problem: outcome.clone().err(), lent: outcome.ok().or(old_lent) };
        self.node.change_whereabouts(|own| _ = own.relays.insert(self.number, state.clone()));
    }

    /// Whether the status already says more than that no try has ended.
    fn has_reason(&self) -> bool {
        let own = self.node.whereabouts.load();
        own.relays.get(&self.number).is_some_and(|it| it.problem.as_deref() != Some(NOT_YET))
    }

    async fn run(self) {
        let mut pause = FIRST_RETRY;
        loop {
            let Err(refusal) = self.keep_tunnel(&mut pause).await;
            let hint = match refusal.code {
                Code::Refused
                    if NOT_SET_UP
                        .iter()
                        .any(|why| refusal.explanation.contains(&why.to_string())) =>
                {
                    "; it needs \"relay\" in `roles`, and this host's key in `relay_allow`"
                }
                _ => "",
            };
            self.report(Err(format!("{}{hint}", refusal.explanation)));
            sleep(pause).await;
            pause = (2 * pause).min(LONGEST_RETRY);
        }
    }

    async fn keep_tunnel(&self, pause: &mut Duration) -> Result<std::convert::Infallible, Refusal> {
        let host = Host::Keyed(self.relay.clone());
        let route = self.resolver.find(&host).await.map_err(|miss| miss.refusal)?;
        self.resolver.settings().trust.check_host(self.relay.identity())?;
        let (link, (leases, mut lease)) = (Link::default(), watch::channel(None));
        let hello = || {
            let (function, payload) = Message::Hello.encode();
            link.send(function, payload);
        };
        hello();
        self.node.bridge.relays.write().insert(self.number, link.clone());
        self.node.open_link(route.clone(), SERVICE, link.clone(), self.on_datagram(leases));
        let renew = async {
            loop {
                match timeout(HELLO_EVERY, lease.changed()).await {
                    Ok(Ok(())) => {
                        let (path, terms) =
                            lease.borrow_and_update().clone().expect("it has been set");
                        let route = self.resolver.find(&host).await.unwrap_or(route.clone());
                        self.report(Ok(self.lent(route.target(), path, terms)));
                        *pause = FIRST_RETRY;
                        sleep(HELLO_EVERY).await;
                    }
                    Ok(Err(_)) => std::future::pending().await,
                    Err(_) if lease.borrow().is_some() => {
                        self.report(Err("it has stopped answering".into()))
                    }
                    Err(_) if !self.has_reason() => self.report(Err(NO_ANSWER.into())),
                    Err(_) => {}
                }
                hello();
            }
        };
        tokio::select! { refusal = link.ended() => Err(refusal), never = renew => never }
    }

    fn on_datagram(&self, leases: watch::Sender<Option<(Path, Terms)>>) -> OnDatagram {
        let (bridge, link) = (self.node.bridge.clone(), self.number);
        Box::new(move |Sender { path, .. }, function, payload| {
            match Message::parse(function, payload) {
                Ok(Message::Packet { caller, by_tcp, packet }) => {
                    let (local, via) = (Ipv4Addr::UNSPECIFIED.into(), Via::Relay { link, by_tcp });
                    bridge.deliver(Path { local, remote: caller, via }, packet);
                }
                Ok(Message::Lease(terms)) => _ = leases.send_replace(Some((path, terms))),
                _ => {}
            }
        })
    }

    /// Unless the relay says otherwise, callers reach it where this host does.
    fn lent(
        &self,
        relay: &Target,
        path: Path,
        Terms { port, tcp_port, observed, mut public }: Terms,
    ) -> Lent {
        // They go in this host's signed record.
        public.retain(is_remote);
        let others = relay.addresses.iter().filter(|at| at.is_ipv6() != path.remote.is_ipv6());
        let known = [&path.remote].into_iter().chain(others.take(1));
        let addresses = match public.is_empty() {
            true => known.map(|at| SocketAddr::new(at.ip(), port)).collect(),
            false => public,
        };
        let place = match &self.relay {
            HostAddress::Named(named) => Place::Name(named.name.clone(), port),
            HostAddress::Numeric(_) => Place::Address(addresses[0]),
        };
        let (tcp_port, observed) =
            ((tcp_port != 0).then_some(tcp_port), (path.via == Via::Udp).then_some(observed));
        Lent { place, addresses, tcp_port, observed }
    }
}
