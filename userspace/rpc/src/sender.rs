use crate::Error;
use crate::frame::Header;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::task::{Context, Poll};
use tokio::io::AsyncWrite;

/// Where a [`Sender`] writes its frames.
pub trait FrameSink: Send + Sync {
    /// The longest payload that one write is likely to take whole.
    fn poll_room(&mut self, cx: &mut Context) -> Poll<io::Result<usize>>;

    fn poll_write(&mut self, cx: &mut Context, bytes: &[IoSlice]) -> Poll<io::Result<usize>>;

    /// Resets the connection in the middle of a frame.
    fn abort(&mut self);
}

/// The sending half of a connection. As an [`AsyncWrite`] it sends messages of function 0, and
/// `shutdown` is [`Self::finish`]. A call that is cancelled sends its frame whole or not at all.
pub struct Sender {
    sink: Box<dyn FrameSink>,
    /// The rest of a frame that a cancelled call had begun.
    unsent: Vec<u8>,
    finished: bool,
}

/// Keeps what is left of a frame if the call that writes it is dropped.
struct Remainder<'a>(&'a mut [IoSlice<'a>], &'a mut Vec<u8>);

impl Drop for Remainder<'_> {
    fn drop(&mut self) {
        self.0.iter().for_each(|slice| self.1.extend_from_slice(slice));
    }
}

impl Sender {
    pub fn new(sink: impl FrameSink + 'static) -> Self {
        Self { sink: Box::new(sink), unsent: Vec::new(), finished: false }
    }

    /// After an error, the receiver has the reason.
    pub async fn send(&mut self, function: u16, payload: &[u8]) -> Result<(), Error> {
        self.send_frame(Header::message(function, payload.len())?, payload).await
    }

    /// Sends a datagram, which may be lost or overtaken but never arrives twice. Both ends must have
    /// asked for datagrams. One that is too large is refused here, and the connection goes on.
    pub async fn send_datagram(&mut self, function: u16, payload: &[u8]) -> Result<(), Error> {
        self.send_frame(Header::datagram(function, payload.len())?, payload).await
    }

    /// Ends this direction cleanly. The other stays open.
    pub async fn finish(&mut self) -> Result<(), Error> {
        if self.finished {
            self.flush_unsent().await
        } else {
            self.send_frame(Header::END, &[]).await
        }
    }

    /// Aborts both directions.
    pub async fn reset(&mut self) -> Result<(), Error> {
        if self.unsent.is_empty() {
            return self.send_frame(Header::RESET, &[]).await;
        }
        self.unsent.clear();
        self.sink.abort();
        Ok(())
    }

    async fn flush_unsent(&mut self) -> Result<(), Error> {
        while !self.unsent.is_empty() {
            let written = poll_fn(|cx| self.sink.poll_write(cx, &[IoSlice::new(&self.unsent)]));
            let written = written.await?;
            self.unsent.drain(..written);
        }
        Ok(())
    }

    async fn send_frame(&mut self, header: Header, payload: &[u8]) -> Result<(), Error> {
        self.flush_unsent().await?;
        let encoded = header.encode();
        let mut slices = [IoSlice::new(&encoded), IoSlice::new(payload)];
        let mut written = poll_fn(|cx| self.sink.poll_write(cx, &slices)).await?;
        self.finished |= header == Header::END;
        let mut rest = Remainder(&mut slices, &mut self.unsent);
        loop {
            IoSlice::advance_slices(&mut rest.0, written);
            if rest.0.is_empty() {
                return Ok(());
            }
            written = poll_fn(|cx| self.sink.poll_write(cx, rest.0)).await?;
        }
    }
}

impl AsyncWrite for Sender {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if self.finished {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        }
        std::task::ready!(self.as_mut().poll_flush(cx))?;
        let len = bytes.len().min(std::task::ready!(self.sink.poll_room(cx))?);
        let sent = pin!(self.send(0, &bytes[..len])).poll(cx)?;
        // A frame that has begun is taken: its rest waits in `unsent`.
        if sent.is_pending() && self.unsent.is_empty() {
            Poll::Pending
        } else {
            Poll::Ready(Ok(len))
        }
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        pin!(self.flush_unsent()).poll(cx).map_err(Into::into)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        pin!(self.finish()).poll(cx).map_err(Into::into)
    }
}
