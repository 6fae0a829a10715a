//! Where a [`crate::Receiver`] gets its frames.

use crate::{Fields, MAX_LINE, Refusal};
use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader, ReadBuf};

const READ_BUFFER: usize = 8 * 1024;

/// Gives the service's verdict, and after that reads as frames. It is read a few bytes at a time, so
/// it should be buffered.
pub trait FrameSource: AsyncRead + Send + Sync + Unpin {
    /// It is not called again once it is ready.
    fn poll_verdict(&mut self, cx: &mut Context) -> Poll<Result<(), Refusal>>;

    /// Those of an accepted connection. Most callers never ask for them.
    fn fields(&self) -> Fields;
}

impl<S: FrameSource> FrameSource for BufReader<S> {
    fn poll_verdict(&mut self, cx: &mut Context) -> Poll<Result<(), Refusal>> {
        self.get_mut().poll_verdict(cx)
    }

    fn fields(&self) -> Fields {
        self.get_ref().fields()
    }
}

/// A daemon's socket, on which the verdict is an `OK` or `ERR` line.
pub(crate) struct SocketSource<R> {
    socket: BufReader<R>,
    line: Vec<u8>,
    fields: Fields,
}

impl<R: AsyncRead> SocketSource<R> {
    pub fn new(socket: R) -> Self {
        let socket = BufReader::with_capacity(READ_BUFFER, socket);
        Self { socket, line: Vec::new(), fields: Fields::default() }
    }
}

impl<R: AsyncRead + Send + Sync + Unpin> FrameSource for SocketSource<R> {
    fn poll_verdict(&mut self, cx: &mut Context) -> Poll<Result<(), Refusal>> {
        let mut socket = (&mut self.socket).take((MAX_LINE - self.line.len()) as u64);
        // A line that is cut short has no newline, whatever cut it.
        let _ = ready!(pin!(socket.read_until(b'\n', &mut self.line)).poll(cx));
        self.fields = match str::from_utf8(&std::mem::take(&mut self.line)) {
            Ok(line) if line.ends_with('\n') => Fields::parse(line),
            _ => Err(Refusal::unanswered()),
        }?;
        Poll::Ready(Ok(()))
    }

    fn fields(&self) -> Fields {
        self.fields.clone()
    }
}

impl<R: AsyncRead + Unpin> AsyncRead for SocketSource<R> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        out: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(cx, out)
    }
}
