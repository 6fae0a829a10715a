use crate::{Receiver, Sender};
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// A byte stream, by [`AsyncRead`] and [`AsyncWrite`], whose halves also carry messages and
/// datagrams. They can be used at once, or moved to different tasks. Dropping the sender before
/// [`Sender::finish`] or `shutdown` resets the connection.
pub struct Connection {
    pub sender: Sender,
    pub receiver: Receiver,
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        out: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.receiver).poll_read(cx, out)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.sender).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.sender).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.sender).poll_shutdown(cx)
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::FrameSink;
    use futures_util::FutureExt;
    use std::io::IoSlice;
    use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};

    impl FrameSink for DuplexStream {
        fn poll_room(&mut self, _: &mut Context) -> Poll<io::Result<usize>> {
            Poll::Ready(Ok(1000))
        }

        fn poll_write(&mut self, cx: &mut Context, bytes: &[IoSlice]) -> Poll<io::Result<usize>> {
            Pin::new(self).poll_write_vectored(cx, bytes)
        }

        fn abort(&mut self) {
            let _ = self.shutdown().now_or_never();
        }
    }

    /// Two ends joined by pipes that hold `capacity` bytes.
    pub fn pair(capacity: usize) -> [Connection; 2] {
        let ((a, from_a), (b, from_b)) = (duplex(capacity), duplex(capacity));
        [(a, from_b), (b, from_a)].map(|(sink, source)| Connection {
            sender: Sender::new(sink),
            receiver: Receiver::new(b"OK\n".chain(source)),
        })
    }

    #[tokio::test]
    async fn calls_cancelled_at_every_byte_lose_and_repeat_nothing() {
        let [mut near, mut far] = pair(1);
        assert!(near.sender.send(7, b"begun").now_or_never().is_none());
        assert!(near.sender.send(8, b"never begun").now_or_never().is_none());
        let mut messages = Vec::new();
        while messages.last() != Some(&None) {
            let _ = near.shutdown().now_or_never();
            messages.extend(far.receiver.receive().now_or_never().map(Result::unwrap));
            tokio::task::yield_now().await;
        }
        let begun = crate::Message { function: 7, payload: b"begun".into(), is_datagram: false };
        assert_eq!(messages, [Some(begun), None]);
    }

    #[tokio::test]
    async fn stream_skips_datagrams_and_tells_a_reset_from_an_end() {
        let ([mut near, mut far], sent) = (pair(5), vec![9; 5000]);
        let mut received = Vec::new();
        let write = async {
            near.sender.send_datagram(1, b"aside").await?;
            near.sender.send(1, b"").await?;
            near.write_all(&sent).await?;
            near.shutdown().await
        };
        tokio::try_join!(write, far.read_to_end(&mut received)).unwrap();
        assert_eq!(received, sent);
        drop(far);
        assert_eq!(near.read_u8().await.unwrap_err().kind(), io::ErrorKind::ConnectionReset);
    }
}
