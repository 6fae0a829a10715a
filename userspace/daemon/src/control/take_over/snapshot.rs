//! The daemon's whole state, as it passes to a successor.

use crate::control::requests::{Job, Requests};
use crate::control::workers::Paused;
use crate::offers::Offers;
use crate::proxy::{Prepared, SavedProxy};
use crate::server::{SavedServer, SavingServer};
use anyhow::{Result, anyhow, ensure};
use foldhash::HashSet;
use minimalt_directory::server::SavedDirectory;
use minimalt_directory::{AuthorityId, RevocationList, SavedRoute};
use minimalt_io::PuzzleMode;
use minimalt_io::handover::{Channel, Message};
use minimalt_proto::Time;
use minimalt_runtime::engine::relay::SavedLease;
use minimalt_runtime::engine::{SavedNode, SavedWorker};
use minimalt_xdp::Attachments;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use std::io;
use std::rc::Rc;
use std::sync::Arc;

/// The shared state follows it, and then each worker's endpoint, in messages of their own. The
/// parameters are references when it is written.
#[derive(Serialize, Deserialize)]
struct Snapshot<Server, Offers> {
    paused_at: Time,
    port: u16,
    attachments: Attachments,
    node: SavedNode,
    workers: Vec<(SavedWorker, Server)>,
    offers: Offers,
    jobs: Vec<Rc<Job>>,
    proxies: Vec<SavedProxy>,
    leases: Vec<SavedLease>,
    routes: Vec<SavedRoute>,
    directory: SavedDirectory,
    revocations: Vec<ByteBuf>,
    /// What the configuration had, to tell whether the successor's differs.
    authorities: HashSet<AuthorityId>,
    puzzle: (PuzzleMode, u8),
}

/// The workers must be paused, and no other task may run. Returns about how many bytes it has.
pub(super) fn send(
    channel: &Channel,
    requests: &Requests,
    workers: &[Paused],
    (attachments, paused_at): (Attachments, Time),
) -> io::Result<usize> {
    let Requests { node, shared, reloader, .. } = requests;
    channel.send(&Snapshot::<SavingServer, &Offers> {
        paused_at,
        port: node.address().port(),
        attachments,
        node: node.save()?,
        workers: workers
            .iter()
            .map(|one| (one.worker.save(&one.core), one.server.save()))
            .collect(),
        offers: &shared.offers,
        jobs: requests.jobs(),
        proxies: reloader.proxies.save(),
        leases: shared.relay.save()?,
        routes: shared.resolver.save(),
        directory: shared.directory.save(),
        revocations: [shared.revocations.lists(), shared.revocations.earlier_lists()]
            .concat()
            .iter()
            .map(|list| ByteBuf::from(list.encoded()))
            .collect(),
        authorities: shared.policy.load().names.trust.authorities(),
        puzzle: reloader.origin.puzzle.get(),
    })?;
    channel.send_bytes(&node.shared_state.save()?)?;
    workers.iter().try_for_each(|one| channel.send_bytes(&one.core.endpoint.save()?))?;
    Ok(channel.bytes_sent())
}

/// A snapshot that has all arrived.
pub(super) struct Received {
    main: Message,
    shared_state: Message,
    endpoints: Vec<Message>,
}

#[derive(Default)]
pub(in crate::control) struct Restored {
    pub attachments: Attachments,
    pub paused_at: Option<Time>,
    pub tunnels: usize,
    pub connections: usize,
    /// Those that the new configuration does not allow.
    pub reset: usize,
}

impl Received {
    pub fn from(channel: &Channel, workers: usize) -> io::Result<Self> {
        let (main, shared_state) = (channel.receive()?, channel.receive()?);
        let endpoints = (0..workers).map(|_| channel.receive()).collect::<Result<_, _>>()?;
        Ok(Self { main, shared_state, endpoints })
    }

    /// It reads and writes no socket, so the old daemon can still go on. For that to hold, neither
    /// the workers nor any other task may run before its verdict.
    pub fn restore(
        self,
        requests: &Rc<Requests>,
        workers: &mut [Paused],
        proxies: Prepared,
    ) -> Result<Restored> {
        let Requests { node, shared, reloader, .. } = &**requests;
        let saved: Snapshot<SavedServer, Offers> = self.main.decode()?;
        ensure!(
            saved.workers.len() == workers.len(),
            "the snapshot is of another number of workers"
        );
        ensure!(
            saved.port == node.address().port(),
            "the daemon has just changed its port\n  fix: try again"
        );
        let (names, held) = (shared.policy.load().names.clone(), shared.revocations.lists());
        for bytes in saved
            .revocations
            .iter()
            .filter(|bytes| held.iter().all(|list| list.encoded() != &bytes[..]))
        {
            let list = RevocationList::decode(bytes)
                .map_err(|_| anyhow!("a revocation list is damaged"))?;
            // The new configuration may not trust its CA.
            let _ = shared.revocations.offer(&names, Arc::new(list));
            shared.apply_revocations();
        }
        let policy = shared.policy.load_full();
        let authorities = policy.names.trust.authorities();
        let keeps_authorities = saved.authorities.is_subset(&authorities);
        node.shared_state.restore(&self.shared_state.bytes)?;
        node.restore(saved.node, &shared.tcp)?;
        let (mode, bits) = reloader.origin.puzzle.get();
        if saved.puzzle != (mode, bits) {
            node.defence().set_mode(mode, Some(bits))?;
        }
        shared.offers.restore(saved.offers);
        shared.resolver.restore(saved.routes, keeps_authorities);
        shared.directory.restore(saved.directory, saved.authorities == authorities);
        if let Some(relay) = &policy.relay {
            shared.relay.restore(saved.leases, &relay.settings)?;
        }
        let mut restored = Restored {
            attachments: saved.attachments,
            paused_at: Some(saved.paused_at),
            ..Restored::default()
        };
        for (Paused { worker, core, server }, ((saved_worker, saved_server), endpoint)) in
            workers.iter_mut().zip(saved.workers.into_iter().zip(self.endpoints))
        {
            worker.restore(core, saved_worker, &endpoint.bytes)?;
            restored.tunnels += core.endpoint.tunnel_count();
            restored.connections += core.endpoint.connection_count();
            restored.reset += server.restore(core, saved_server, keeps_authorities);
        }
        reloader.proxies.apply(proxies, saved.proxies);
        saved.jobs.into_iter().for_each(|job| requests.start(job, None));
        minimalt_sodium::wipe_stack();
        Ok(restored)
    }
}
