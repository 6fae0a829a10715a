//! How a table's callers get to the workers.

use crate::caller::{Caller, Forward};
use crate::descriptors::{DescriptorLimit, out_of_descriptors};
use crate::server::{Command, LISTENING_WORKER, Node};
use minimalt_api::Connect;
use minimalt_io::handover::Shared;
use minimalt_rpc::Refusal;
use socket2::Socket;
use std::sync::Arc;
use std::time::Duration;

/// After an error, most likely for want of descriptors, trying again at once would spin.
pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub(super) struct Entrance {
    pub node: Arc<Node>,
    pub forward: Shared<Forward>,
    pub to: Connect,
}

impl Entrance {
    /// False for a socket that would take from the descriptors kept for the API.
    pub fn has_room_for(&self, socket: &Socket) -> bool {
        let has_room = DescriptorLimit::current().is_below_reserve(socket);
        if !has_room {
            self.forward.report(out_of_descriptors());
        }
        has_room
    }

    pub fn call(&self, socket: Socket, to: Connect) {
        let caller = Caller::forwarded(socket, to.mode, &self.forward);
        match self.node.mailboxes[LISTENING_WORKER].is_full() {
            true => caller.refuse(&Refusal::overloaded()),
            false => self.node.send(LISTENING_WORKER, Command::Call(caller, to)),
        }
    }

    /// Runs `work` until it is done, or the table has gone.
    pub async fn while_open(&self, work: impl Future<Output = ()>) {
        tokio::select! { biased; () = self.forward.ended() => {}, () = work => {} }
    }
}
