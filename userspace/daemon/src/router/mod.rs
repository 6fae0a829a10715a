//! The access-router role: runs the programs, and answers its hosts' requests for addresses.

mod hosts;
mod network;

pub use network::check as check_router;

use crate::config::RouterSettings;
use anyhow::{Context, Result, ensure};
use hosts::Hosts;
use minimalt_api::status;
use minimalt_io::now;
use minimalt_proto::limits::ADDRESS_KEY_PERIOD;
use minimalt_proto::{Identity, Time};
use minimalt_runtime::engine::site::wire::{Message, Reason};
use minimalt_runtime::engine::{Link, OnDatagram, Sender};
use minimalt_sodium::SigningKey;
use minimalt_xdp::router::{Attachment, Interface, Programs};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

const CHECK_EVERY: Duration = Duration::from_secs(1);

pub struct Router {
    interfaces: [Interface; 2],
    attachment: Attachment,
    hosts: Mutex<Hosts>,
    /// When the key is next replaced, and the interfaces next checked.
    due: Mutex<(Time, Time)>,
}

impl Router {
    /// It needs privilege. `inherited` has a predecessor's XDP links, by interface.
    pub fn attach(
        settings: &RouterSettings,
        key: &SigningKey,
        inherited: BTreeMap<u32, OwnedFd>,
    ) -> Result<Arc<Self>> {
        let interfaces = network::check(settings)?;
        let (programs, mut maps) = Programs::load().map_err(|error| {
            anyhow::anyhow!(
                "cannot load the access router: {error}\n  fix: run as root, on Linux 6.1 or later"
            )
        })?;
        maps.set_site(settings.prefix, &interfaces)?;
        let router = Self {
            attachment: Attachment::new(programs, &interfaces, inherited)?,
            hosts: Hosts::new(maps, settings.prefix, key.clone(), interfaces[0].splits_batches())
                .into(),
            interfaces,
            due: Mutex::new((now() + ADDRESS_KEY_PERIOD, Time::ZERO)),
        };
        router.tick(now()).map(|()| router.into())
    }

    /// For a successor, once the old daemon has gone.
    pub fn replace_predecessor(&self) -> Result<()> {
        self.attachment.replace_inherited().context("cannot take the access router over")
    }

    pub fn copy_links(&self) -> io::Result<BTreeMap<u32, OwnedFd>> {
        self.attachment.copy_links()
    }

    /// The daemon has no privilege to attach again, so it must exit if this fails.
    pub fn tick(&self, now: Time) -> Result<()> {
        let (rotate_at, check_at) = &mut *self.due.lock();
        if now < *check_at {
            return Ok(());
        }
        *check_at = now + CHECK_EVERY;
        let mut interfaces = self.interfaces.clone();
        for interface in &mut interfaces {
            ensure!(
                interface.refresh(),
                "the access router's interface {} has gone",
                interface.name
            );
        }
        let inside = network::subnets(&self.interfaces[0].name);
        let hosts = &mut *self.hosts.lock();
        hosts.maps.set_site(hosts.prefix, &interfaces)?;
        hosts.tick(now, inside);
        if now >= *rotate_at {
            *rotate_at = now + ADDRESS_KEY_PERIOD;
            hosts.maps.rotate().context("cannot replace the access router's key")?;
            minimalt_sodium::wipe_stack();
        }
        Ok(())
    }

    /// Cuts off the hosts that are no longer allowed.
    pub fn review(&self, is_allowed: impl Fn(&Identity) -> bool) {
        self.hosts.lock().retain(now(), is_allowed);
    }

    /// The caller attaches the link to the host's connection.
    pub fn serve(self: &Arc<Self>, host: Identity) -> Result<(Link, OnDatagram), Reason> {
        let (router, link) = (self.clone(), self.hosts.lock().admit(now(), host)?);
        let replies = link.clone();
        let on_datagram = move |Sender { path, is_validated }, function, payload: &[u8]| {
            let Ok(Message::Fetch { count }) = Message::parse(function, payload) else { return };
            let send = |message: Message| {
                let (function, payload) = message.encode();
                replies.send(function, payload)
            };
            // Or a host could have packets from outside sent to any address inside.
            if is_validated
                && !replies.has_ended()
                && let Err(reason) = router.hosts.lock().fetch(now(), host, path, count, send)
            {
                send(Message::Refusal(reason));
            }
        };
        Ok((link, Box::new(on_datagram)))
    }

    pub fn status(&self, label: impl Fn(&Identity) -> Option<String>) -> status::OwnRouter {
        let [inside, outside] =
            self.interfaces.each_ref().map(|interface| status::RouterInterface {
                interface: interface.name.clone(),
                mode: interface.mode().map(|mode| mode.name().into()),
            });
        let hosts = self.hosts.lock();
        let counters = hosts.maps.counters().into_iter().flatten();
        status::OwnRouter {
            inside,
            outside,
            prefix: hosts.prefix.to_string(),
            hosts: hosts.list(label),
            counters: counters.map(|(name, count)| (name.into(), count)).collect(),
        }
    }
}
