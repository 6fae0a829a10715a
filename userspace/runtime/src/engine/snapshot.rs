//! What a [`Node`] hands to a daemon that takes over.

use super::defence::SavedDefence;
use super::tcp::{SavedStream, Terminal};
use super::{Node, TcpAcceptor, Whereabouts};
use minimalt_io::TokenState;
use minimalt_proto::EphemeralKeys;
use serde::{Deserialize, Serialize};
use std::io;
use std::sync::Arc;

#[derive(Serialize, Deserialize)]
pub struct SavedNode {
    ephemeral_keys: Option<EphemeralKeys>,
    tokens: TokenState,
    defence: SavedDefence,
    whereabouts: Whereabouts,
    streams: Vec<SavedStream>,
}

impl<C: Send + 'static> Node<C> {
    /// Neither the workers nor the runtime's other tasks may run from now on, unless the snapshot
    /// goes unused. [`Self::shared_state`] is saved by itself.
    pub fn save(&self) -> io::Result<SavedNode> {
        Ok(SavedNode {
            ephemeral_keys: self.host_keys.load().as_ref().map(|keys| keys.ephemeral_keys()),
            tokens: self.steering.token_state(),
            defence: self.defence().save(),
            whereabouts: Whereabouts::clone(&self.whereabouts.load()),
            streams: self.bridge.streams().save()?,
        })
    }

    /// It sends nothing until the runtime's other tasks run.
    pub fn restore(&self, saved: SavedNode, tcp: &Arc<TcpAcceptor>) -> io::Result<()> {
        let own = self.host_keys.load_full().zip(saved.ephemeral_keys);
        self.host_keys.store(own.map(|(own, keys)| Arc::new(own.with_ephemeral_keys(keys))));
        self.steering.restore_tokens(saved.tokens)?;
        self.defence().restore(saved.defence)?;
        let Whereabouts { advertised, relays, site, .. } = saved.whereabouts;
        self.change_whereabouts(|own| {
            (own.advertised, own.relays, own.site) =
                (advertised.clone(), relays.clone(), site.clone())
        });
        saved.streams.into_iter().try_for_each(|stream| self.bridge.restore(stream, tcp))
    }
}
