//! The addresses of services' targets that are given by name. A worker cannot wait for the DNS, so
//! the control plane asks it.

use crate::config::Policy;
use foldhash::HashMap;
use minimalt_directory::Place;
use minimalt_io::now;
use minimalt_proto::Time;
use parking_lot::Mutex;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;

/// Containers change their addresses whenever they restart.
const LIFETIME: Duration = Duration::from_secs(1);
/// How long a connection waits for the DNS when there is an older answer, and when there is none.
const STALE_TIMEOUT: Duration = Duration::from_millis(250);
const TIMEOUT: Duration = Duration::from_secs(8);

#[derive(Default)]
struct Entry {
    address: Option<SocketAddr>,
    expires: Time,
    /// It closes when the lookup that is running ends.
    lookup: Option<watch::Receiver<()>>,
    has_warned: bool,
}

#[derive(Default)]
pub struct Targets(Mutex<HashMap<Place, Entry>>);

impl Targets {
    pub fn fresh(&self, place: &Place, now: Time) -> Option<SocketAddr> {
        match place {
            Place::Address(address) => Some(*address),
            Place::Name(..) => self.0.lock().get(place).filter(|it| now < it.expires)?.address,
        }
    }

    /// The last address stays while lookups fail.
    pub async fn resolve(self: &Arc<Self>, place: &Place) -> Option<SocketAddr> {
        let (mut lookup, patience) = {
            let mut entries = self.0.lock();
            let entry = entries.entry(place.clone()).or_default();
            let start = || {
                let (running, lookup) = watch::channel(());
                tokio::spawn(self.clone().look_up(place.clone(), running));
                lookup
            };
            (
                entry.lookup.get_or_insert_with(start).clone(),
                entry.address.map_or(TIMEOUT, |_| STALE_TIMEOUT),
            )
        };
        let _ = tokio::time::timeout(patience, lookup.changed()).await;
        self.0.lock().get(place)?.address
    }

    async fn look_up(self: Arc<Self>, place: Place, _running: watch::Sender<()>) {
        let found = place.resolve_one().await;
        let mut entries = self.0.lock();
        let Some(entry) = entries.get_mut(&place) else { return };
        if let Some(error) = found.as_ref().err().filter(|_| !entry.has_warned) {
            tracing::warn!("cannot resolve the target {place}: {error}");
        }
        (entry.lookup, entry.expires, entry.has_warned) = (None, now() + LIFETIME, found.is_err());
        entry.address = found.ok().or(entry.address);
    }

    pub fn forget_unused(&self, policy: &Policy) {
        let targets =
            || policy.services.values().filter_map(|service| service.to.as_ref()?.place());
        self.0.lock().retain(|place, _| targets().any(|target| target == place));
    }
}
