//! FORWARD: takes a listening socket from an admin, and serves it until that admin's socket closes.
//! Nobody else may, since whoever shares a socket can make calls on it block.

use crate::caller::{Forward, until_closed};
use crate::server::{Command, LISTENING_WORKER, Node};
use minimalt_api::Connect;
use minimalt_io::descriptors;
use minimalt_runtime::engine::WorkerCommand;
use socket2::{Socket, Type};
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::UnixStream;
use tokio::sync::mpsc;

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_WAITING_REPORTS: usize = 64;

async fn receive_listener(stream: &mut UnixStream) -> io::Result<Socket> {
    stream.write_all(b"OK\n").await?;
    let receive =
        stream.async_io(Interest::READABLE, || descriptors::receive(stream.as_fd(), &mut [0]));
    let (_, mut received) = tokio::time::timeout(TIMEOUT, receive).await??;
    let listener = Socket::from(received.pop().ok_or(io::Error::other("no descriptor came"))?);
    if !listener.is_listener()? || listener.r#type()? != Type::STREAM {
        return Err(io::Error::other("it is no listening stream socket"));
    }
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// It also ends when `denied` does.
pub(super) async fn forward(
    node: &Node,
    mut stream: UnixStream,
    uid: u32,
    to: Connect,
    denied: impl Future<Output = ()>,
) {
    let listener = match receive_listener(&mut stream).await {
        Ok(listener) => listener,
        Err(error) => {
            return drop(
                stream.try_write(format!("cannot take the listener: {error}\n").as_bytes()),
            );
        }
    };
    let (reports, mut failures) = mpsc::channel(MAX_WAITING_REPORTS);
    node.send(LISTENING_WORKER, Command::Forward(listener, Arc::new(Forward { to, uid, reports })));
    let report = async {
        while let Some(failure) = failures.recv().await {
            // If the owner does not read them, they are lost.
            let line = failure.replace(char::is_control, " ") + "\n";
            let _ = socket2::SockRef::from(&stream)
                .send_with_flags(line.as_bytes(), libc::MSG_NOSIGNAL);
        }
    };
    tokio::select! { () = report => {}, () = until_closed(&stream) => {}, () = denied => {} }
    failures.close();
    node.broadcast(|| WorkerCommand::Application(Command::ForwardEnded));
}
