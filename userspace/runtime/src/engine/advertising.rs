//! Keeps the addresses of the names in `advertise` up to date.

use super::Node;
use minimalt_directory::Place;
use std::sync::Arc;
use std::time::Duration;
use tokio::task::JoinSet;

const RESOLVE_EVERY: Duration = Duration::from_secs(3);

/// Dropping it ends its tasks.
#[derive(Default)]
pub(super) struct Advertising {
    /// `None` before the first update.
    places: Option<Vec<Place>>,
    tasks: JoinSet<()>,
}

impl Advertising {
    pub fn update<C: Send + 'static>(&mut self, node: &Arc<Node<C>>, places: &[Place]) {
        if self.places.as_deref() == Some(places) {
            return;
        }
        *self = Self { places: Some(places.into()), tasks: JoinSet::new() };
        let old = node.whereabouts.load_full();
        let known = |place: &Place| match place {
            Place::Address(address) => (place.clone(), vec![*address]),
            Place::Name(..) => {
                let held = old.advertised.iter().find(|(name, _)| name == place);
                held.cloned().unwrap_or((place.clone(), Vec::new()))
            }
        };
        node.change_whereabouts(|own| own.advertised = places.iter().map(known).collect());
        for name in places.iter().filter(|place| matches!(place, Place::Name(..))) {
            self.tasks.spawn(follow(node.clone(), name.clone()));
        }
    }
}

/// While the name does not resolve, its last addresses stay.
async fn follow<C: Send + 'static>(node: Arc<Node<C>>, name: Place) {
    let mut has_warned = false;
    loop {
        match name.resolve().await {
            Ok(mut found) => {
                // Another order is no change.
                found.sort();
                found.retain(minimalt_proto::wire::address::is_unicast);
                node.change_whereabouts(|own| {
                    let entries = own.advertised.iter_mut().filter(|(place, _)| *place == name);
                    entries.for_each(|(_, addresses)| addresses.clone_from(&found));
                });
                has_warned = false;
            }
            Err(error) if !std::mem::replace(&mut has_warned, true) => {
                tracing::warn!("`advertise`: cannot resolve {name}, and will keep trying: {error}");
            }
            Err(_) => {}
        }
        tokio::time::sleep(RESOLVE_EVERY).await;
    }
}
