//! A directory's registrations, for a daemon that takes over.

use super::{Registered, Server};
use crate::Name;
use minimalt_proto::Time;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use std::sync::Arc;

#[derive(Serialize, Deserialize)]
pub struct SavedDirectory {
    registered: Vec<(Name, ByteBuf, Time, Registered)>,
    /// The DNS has yet to be told of these.
    unpublished: Vec<Name>,
    open_since: Option<Time>,
}

impl Server {
    pub fn save(&self) -> SavedDirectory {
        let records = self.records.read();
        let registered = records.registered.entries().map(|(name, (record, until, note))| {
            (name.clone(), ByteBuf::from(&**record), *until, *note)
        });
        SavedDirectory {
            registered: registered.collect(),
            unpublished: self.unpublished.lock().names(),
            open_since: self.roles.load().is_some().then(|| self.timers.lock().open_since),
        }
    }

    /// Call after [`Self::configure`]. Unless it `trusts_same` CAs as its predecessor, every chain
    /// is checked again when it is next renewed.
    pub fn restore(self: &Arc<Self>, saved: SavedDirectory, trusts_same: bool) {
        let Some(open_since) = saved.open_since else { return };
        for (name, record, until, mut note) in saved.registered {
            if !trusts_same {
                note.certificate = [0; 16];
            }
            self.records.write().registered.put(
                name,
                (record.into_vec().into(), until, note),
                |_| false,
            );
        }
        if trusts_same {
            self.timers.lock().open_since = open_since;
        }
        saved.unpublished.into_iter().for_each(|name| self.publish(name, None));
        self.sweep(false);
    }
}
