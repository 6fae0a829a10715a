//! Joins a byte stream to a connection, keeping half-closes and resets apart.

use anyhow::{Context, Result};
use minimalt_client::{Client, Connection, Dial, Message, Receiver, Sender};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use std::fs::File;
use std::io::{IsTerminal, Read};
use std::os::fd::AsFd;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// A buffer starts small, since most connections are, and grows while reads fill it.
pub(super) const FIRST_READ: usize = 4096;
const MAX_READ: usize = 256 * 1024;

/// Fails only for the input. If the daemon stops taking messages, the receiver learns why.
async fn upload(mut input: impl AsyncRead + Unpin, sender: &mut Sender) -> Result<()> {
    let mut buffer = vec![0; FIRST_READ];
    loop {
        let len = input.read(&mut buffer).await.context("cannot read the input")?;
        if len == 0 {
            let _ = sender.finish().await;
            return Ok(());
        }
        if sender.send(0, &buffer[..len]).await.is_err() {
            return Ok(());
        }
        if len == buffer.len() {
            buffer.resize((4 * len).min(MAX_READ), 0);
        }
    }
}

async fn download(receiver: &mut Receiver, mut output: impl AsyncWrite + Unpin) -> Result<()> {
    let mut message = Message::default();
    while receiver.receive_into(&mut message).await? {
        output.write_all(&message.payload).await.context("cannot write the output")?;
        output.flush().await.context("cannot write the output")?;
    }
    output.shutdown().await.context("cannot end the output")
}

/// Succeeds only if both directions end cleanly. `on_end` runs when the output is complete, and
/// says whether to go on with the input.
pub(super) async fn bridge(
    input: impl AsyncRead + Unpin,
    output: impl AsyncWrite + Unpin,
    Connection { mut sender, mut receiver }: Connection,
    on_end: impl FnOnce() -> bool,
) -> Result<()> {
    let (stop_input, input_stopped) = tokio::sync::oneshot::channel();
    let up = async {
        tokio::select! {
            uploaded = upload(input, &mut sender) => uploaded?,
            Ok(()) = input_stopped => drop(sender.finish().await),
        };
        std::future::pending().await
    };
    let down = async {
        download(&mut receiver, output).await?;
        if !on_end() {
            let _ = stop_input.send(());
        }
        Ok(receiver.closed().await?)
    };
    tokio::select! {
        biased;
        failed = up => failed,
        closed = down => closed,
    }
}

/// Input that is already there, to go in the first packet.
fn waiting_input() -> Result<Vec<u8>> {
    let stdin = std::io::stdin();
    if poll(&mut [PollFd::new(stdin.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO)? == 0
        || stdin.is_terminal()
    {
        return Ok(Vec::new());
    }
    let mut first = vec![0; FIRST_READ];
    let len = File::from(stdin.as_fd().try_clone_to_owned()?)
        .read(&mut first)
        .context("cannot read the input")?;
    first.truncate(len);
    Ok(first)
}

pub(super) async fn open(client: &Client, dial: &Dial, first: &[u8]) -> Result<Connection> {
    Ok(match first {
        [] => client.connect(dial).await?,
        first => client.connect_with(dial, 0, first).await?,
    })
}

pub async fn connect(client: &Client, dial: &Dial) -> Result<()> {
    let connection = open(client, dial, &waiting_input()?).await?;
    let output = tokio::fs::File::from_std(std::io::stdout().as_fd().try_clone_to_owned()?.into());
    let on_end = || {
        // Whoever reads our output must see its end while the input may still flow.
        let _ = nix::sys::socket::shutdown(libc::STDOUT_FILENO, nix::sys::socket::Shutdown::Write);
        let _ = File::options().write(true).open("/dev/null").map(nix::unistd::dup2_stdout);
        // A person at a terminal expects the prompt back.
        !std::io::stdin().is_terminal()
    };
    bridge(tokio::io::stdin(), output, connection, on_end).await
}
