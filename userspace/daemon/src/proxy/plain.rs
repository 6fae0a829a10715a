//! A `[socks]` connection that has fallen back to plain TCP.

use crate::async_socket::AsyncSocket;
use serde::{Deserialize, Serialize};
use std::io::{self, Read};
use std::net::Shutdown;

const BUFFER_LEN: usize = 16 * 1024;

#[derive(Serialize, Deserialize)]
pub(super) struct Plain(pub AsyncSocket, pub AsyncSocket);

/// Bytes leave one socket only once the other has them, so a successor needs nothing but the two.
async fn copy(from: &AsyncSocket, to: &AsyncSocket) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER_LEN];
    while let len @ 1.. = from.peek(&mut buffer).await? {
        let sent = to.write(&buffer[..len]).await?;
        (&*from.get()).read_exact(&mut buffer[..sent])?;
    }
    match to.get().shutdown(Shutdown::Write) {
        // A predecessor had passed the end on, and the other direction has ended too.
        Err(error) if error.kind() == io::ErrorKind::NotConnected => Ok(()),
        other => other,
    }
}

impl Plain {
    /// After an error, both close with a RST.
    pub async fn run(&self) -> io::Result<()> {
        let Self(program, server) = self;
        tokio::try_join!(copy(program, server), copy(server, program))?;
        program.get().set_linger(None).and(server.get().set_linger(None))
    }
}
