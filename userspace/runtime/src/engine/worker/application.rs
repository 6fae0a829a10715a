use super::Core;
use minimalt_proto::{ConnectionKey, Incoming, MoveHint, Rejection, ServiceName};
use std::net::SocketAddr;

/// What holds a worker's connections. The worker calls it on its own thread, in the order below.
/// No method may block.
pub trait Application {
    /// What other threads send it, by [`crate::engine::Node::send`].
    type Command: Send + 'static;

    /// For what it has registered with [`Core::registry`].
    fn on_ready(&mut self, _: &mio::event::Event) {}

    fn on_command(&mut self, core: &mut Core<Self::Command>, command: Self::Command);

    /// Takes new local callers.
    fn before_receive(&mut self, _: &mut Core<Self::Command>) {}

    /// It must accept or reset the connection, and release it in the end.
    fn on_incoming(&mut self, core: &mut Core<Self::Command>, incoming: Incoming);

    /// The endpoint has refused a caller that could not prove the user it `claimed` to be.
    fn on_rejected(
        &mut self,
        core: &mut Core<Self::Command>,
        service: ServiceName,
        peer: SocketAddr,
        why: Rejection,
    );

    /// The connection may be one that it does not hold.
    fn on_changed(&mut self, core: &mut Core<Self::Command>, connection: ConnectionKey);

    /// How many connections it has been given and has yet to serve.
    fn queued(&self) -> usize {
        0
    }

    /// Moves bytes to and from connections.
    fn before_send(&mut self, _: &mut Core<Self::Command>) {}

    /// For system calls that can wait until the packets have left.
    fn after_send(&mut self, _: &mut Core<Self::Command>) {}

    /// Another worker reads this tunnel's packets. See [`Core::send_tunnel`].
    fn on_move_hint(&mut self, _: &mut Core<Self::Command>, _: MoveHint) {}

    /// Called about once a second.
    fn maintain(&mut self, core: &mut Core<Self::Command>);

    /// Whether it needs another turn at once.
    fn has_work(&self) -> bool {
        false
    }
}
