//! Keeps this host's tunnel to its access router.

use super::site::wire::{Message, Terms};
use super::site::{SERVICE, Site};
use super::whereabouts::SiteState;
use super::{Link, Node, OnDatagram, Sender, WorkerCommand};
use minimalt_directory::{Host, Resolver};
use minimalt_io::now;
use minimalt_rpc::{Code, Refusal};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;
use tokio::time::sleep;

/// It also bounds how long this host takes to notice that the router has restarted.
const TOP_UP_EVERY: Duration = Duration::from_millis(500);
/// The router ignores those that come before this host has proved its address.
const FIRST_FETCH_EVERY: Duration = Duration::from_millis(20);
const SILENT_AFTER: Duration = Duration::from_secs(3);
const RETRY_AFTER: Duration = Duration::from_millis(500);

type Answer = Result<Terms, String>;

pub(super) async fn keep_supplied<C: Send + 'static>(
    node: Arc<Node<C>>,
    site: Arc<Site>,
    resolver: Arc<Resolver>,
) {
    loop {
        let Err(refusal) = keep_tunnel(&node, &site, &resolver).await;
        let hint = match refusal.code {
            Code::Refused => {
                "; it needs \"access-router\" in `roles`, and this host's key in `router.allow`"
            }
            _ => "",
        };
        report(&node, &site, Err(format!("{}{hint}", refusal.explanation)));
        sleep(RETRY_AFTER).await;
    }
}

fn report<C: Send + 'static>(node: &Node<C>, site: &Site, answer: Answer) {
    let (router, old) = (&site.router, node.whereabouts.load().site.clone().unwrap_or_default());
    let new = match answer {
        Ok(Terms { prefix, contact, .. }) => {
            SiteState { prefix: Some(prefix), contact: Some(prefix.join(contact)), problem: None }
        }
        // The router will give the same contact address again.
        Err(why) => SiteState { problem: Some(why), ..old.clone() },
    };
    if new == old {
        return;
    }
    match (&new.problem, new.prefix) {
        (Some(why), _) => tracing::warn!("the access router {router}: {why}"),
        (None, Some(prefix)) => {
            tracing::info!("the access router {router} gives addresses in {prefix}")
        }
        (None, None) => {}
    }
    node.change_whereabouts(|own| own.site = Some(new.clone()));
}

async fn keep_tunnel<C: Send + 'static>(
    node: &Arc<Node<C>>,
    site: &Arc<Site>,
    resolver: &Arc<Resolver>,
) -> Result<Infallible, Refusal> {
    let route =
        resolver.find(&Host::Keyed(site.router.clone())).await.map_err(|miss| miss.refusal)?;
    resolver.settings().trust.check_host(site.router.identity())?;
    let (link, (answers, mut answer)) = (Link::default(), watch::channel(None));
    site.set_link(link.clone(), &route.target().addresses);
    node.open_link(route, SERVICE, link.clone(), on_datagram(node, site.clone(), answers));
    let (mut top_ups, mut heard_at) = (tokio::time::interval(TOP_UP_EVERY), now());
    top_ups.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            refusal = link.ended() => return Err(refusal),
            _ = top_ups.tick() => {
                site.top_up(now());
                if answer.borrow().is_none() && now() - heard_at < TOP_UP_EVERY {
                    top_ups.reset_after(FIRST_FETCH_EVERY);
                }
            }
            // Later answers wait for a tick, since a busy host gets thousands a second.
            Ok(()) = answer.changed(), if answer.borrow().is_none() => answer.mark_changed(),
        }
        if answer.has_changed().unwrap_or(false) {
            heard_at = now();
            answer.borrow_and_update().clone().into_iter().for_each(|it| report(node, site, it));
        } else if now() - heard_at > SILENT_AFTER {
            report(node, site, Err("no answer; check its key, address and port".into()));
        }
    }
}

fn on_datagram<C: Send + 'static>(
    node: &Node<C>,
    site: Arc<Site>,
    answers: watch::Sender<Option<Answer>>,
) -> OnDatagram {
    let workers = node.mailboxes.clone();
    Box::new(move |Sender { path, .. }, function, payload| {
        match Message::parse(function, payload) {
            Ok(Message::Batch(terms, batch)) => {
                let before = site.add(now(), (terms, path.local), batch);
                if before != Some((terms, path.local)) {
                    workers.iter().for_each(|worker| worker.send(WorkerCommand::NetworkChanged));
                }
                if before.is_some_and(|(old, _)| old != terms) {
                    workers.iter().for_each(|worker| worker.send(WorkerCommand::RouterRestarted));
                }
                answers.send_replace(Some(Ok(terms)));
            }
            Ok(Message::Refusal(reason)) => {
                _ = answers.send_replace(Some(Err(reason.explain().into())))
            }
            _ => {}
        }
    })
}
