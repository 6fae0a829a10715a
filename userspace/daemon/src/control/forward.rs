//! FORWARD: takes a listening socket from an admin, and serves it until that admin's socket closes.
//! Nobody else may, since whoever shares a socket can make calls on it block.

use super::exchange::Exchange;
use crate::caller::{Forward, send_line};
use crate::server::{Command, LISTENING_WORKER, Node};
use minimalt_api::Connect;
use minimalt_io::descriptors;
use minimalt_io::handover::{Descriptor, Shared};
use minimalt_runtime::engine::WorkerCommand;
use socket2::{Socket, Type};
use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

const TIMEOUT: Duration = Duration::from_secs(10);

async fn receive_listener(exchange: &Exchange) -> io::Result<Socket> {
    if !exchange.is_answered() {
        exchange.answer("OK\n");
    }
    exchange.flush().await?;
    let receive =
        exchange.socket.read_with(|socket| descriptors::receive(socket.as_fd(), &mut [0]));
    let (_, mut received) = tokio::time::timeout(TIMEOUT, receive).await??;
    let listener = Socket::from(received.pop().ok_or(io::Error::other("no descriptor came"))?);
    if !listener.is_listener()? || listener.r#type()? != Type::STREAM {
        return Err(io::Error::other("it is no listening stream socket"));
    }
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// A predecessor may have taken the listener already.
async fn serve(node: &Node, exchange: &Exchange, to: &Connect) -> io::Result<Shared<Forward>> {
    if exchange.listener.borrow().is_none() {
        let listener = Descriptor(receive_listener(exchange).await?);
        exchange.listener.replace(Some((listener, Forward::new(exchange.uid, None))));
    }
    let held = exchange.listener.borrow();
    let (Descriptor(listener), forward) = held.as_ref().expect("it has been set");
    node.send(
        LISTENING_WORKER,
        Command::Forward(listener.try_clone()?, to.clone(), forward.clone()),
    );
    Ok(forward.clone())
}

/// It also ends when `denied` does.
pub(super) async fn forward(
    node: &Node,
    exchange: &Exchange,
    to: &Connect,
    denied: impl Future<Output = ()>,
) {
    let socket = &exchange.socket;
    let forward = match serve(node, exchange, to).await {
        Ok(forward) => forward,
        Err(error) => {
            send_line(&socket.get(), &format!("cannot take the listener: {error}\n"));
            return;
        }
    };
    let report = async {
        loop {
            // If the owner does not read them, they are lost.
            send_line(&socket.get(), &(forward.next_report().await + "\n"));
        }
    };
    tokio::select! { () = report => {}, () = socket.until_closed() => {}, () = denied => {} }
    forward.end();
    node.broadcast(|| WorkerCommand::Application(Command::ForwardEnded));
}
