//! What a paused worker hands to a daemon that takes over, besides its endpoint.

use super::{Application, Core, Worker};
use minimalt_proto::{ConnectionKey, PuzzleJob};
use serde::{Deserialize, Serialize};
use std::io;

#[derive(Serialize, Deserialize)]
pub struct SavedWorker {
    /// Its own connections, to directories and relays. The successor makes new ones.
    own_connections: Vec<ConnectionKey>,
    solving: Vec<PuzzleJob>,
}

impl<A: Application> Worker<A> {
    /// Runs the commands that wait, and returns whether there were any. They may send others, so
    /// repeat it over all workers until none has any.
    pub fn run_commands(&mut self, core: &mut Core<A::Command>, app: &mut A) -> bool {
        let mut has_run = false;
        while let Some(command) = self.inbox.next() {
            self.on_command(core, app, command);
            has_run = true;
        }
        has_run
    }

    pub fn save(&self, core: &Core<A::Command>) -> SavedWorker {
        let own_connections = self.calls.keys().chain(core.links.keys()).collect();
        SavedWorker { own_connections, solving: self.solving.clone() }
    }

    /// `endpoint` is from [`minimalt_proto::Endpoint::save`]. It sends nothing until the worker runs.
    pub fn restore(
        &mut self,
        core: &mut Core<A::Command>,
        saved: SavedWorker,
        endpoint: &[u8],
    ) -> io::Result<()> {
        core.endpoint.restore(endpoint)?;
        core.read_clock();
        for target in core.endpoint.shared_targets() {
            core.node.set_home(target.clone(), core.index);
        }
        saved.own_connections.into_iter().for_each(|key| core.endpoint.release(key));
        saved.solving.into_iter().for_each(|job| self.solve(core, job));
        Ok(())
    }
}
