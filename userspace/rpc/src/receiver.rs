use crate::frame::{HEADER_LEN, Header, Kind};
use crate::source::{FrameSource, SocketSource};
use crate::{Error, Fields, Refusal};
use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};
use tokio::io::{AsyncRead, AsyncReadExt, ReadBuf};

/// A header alone reserves no more than this, so that a peer cannot claim memory that it never fills.
const FIRST_RESERVATION: usize = 64 * 1024;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Message {
    pub function: u16,
    pub payload: Vec<u8>,
    /// It came as a datagram, outside the order of the messages.
    pub is_datagram: bool,
}

/// The receiving half of a connection. As an [`AsyncRead`] it gives the payloads of messages, and
/// drops datagrams. A call that is cancelled loses nothing.
pub struct Receiver {
    source: Box<dyn FrameSource>,
    verdict: Option<Result<(), Refusal>>,
    fields: Option<Fields>,
    /// The frame being read. Its `len` counts only what the caller has not been given.
    frame: Option<Header>,
    /// What has been read of a header or a payload.
    partial: Vec<u8>,
    /// The first end frame is the peer's. The second confirms that the peer has all that we sent.
    ends: u8,
}

impl Receiver {
    /// `source` gives an `OK` or `ERR` line, and then frames.
    pub fn new(source: impl AsyncRead + Send + Sync + Unpin + 'static) -> Self {
        Self::from_source(SocketSource::new(source))
    }

    pub fn from_source(source: impl FrameSource + 'static) -> Self {
        let source = Box::new(source);
        Self { source, verdict: None, fields: None, frame: None, partial: Vec::new(), ends: 0 }
    }

    /// Waits until the service has accepted. The fields are `server` and `session`.
    pub async fn accepted(&mut self) -> Result<&Fields, Error> {
        self.verdict().await?;
        Ok(self.fields.get_or_insert_with(|| self.source.fields()))
    }

    async fn verdict(&mut self) -> Result<(), Refusal> {
        match &mut self.verdict {
            Some(verdict) => verdict.clone(),
            unread => unread.insert(poll_fn(|cx| self.source.poll_verdict(cx)).await).clone(),
        }
    }

    /// The next whole message or datagram, or `None` after a clean end.
    pub async fn receive(&mut self) -> Result<Option<Message>, Error> {
        let mut message = Message::default();
        Ok(self.receive_into(&mut message).await?.then_some(message))
    }

    /// As [`Self::receive`], reusing a message's buffer. False after a clean end.
    pub async fn receive_into(&mut self, message: &mut Message) -> Result<bool, Error> {
        let Some(header) = self.next_frame(1).await? else { return Ok(false) };
        self.fill(header.len).await?;
        (message.function, message.is_datagram) = (header.function, header.kind == Kind::Datagram);
        std::mem::swap(&mut message.payload, &mut self.partial);
        self.end_frame();
        Ok(true)
    }

    /// After the end has been received: waits until this side has finished too and the peer has all
    /// of it, or until a reset.
    pub async fn closed(&mut self) -> Result<(), Error> {
        if self.ends == 0 {
            return Err(Error::Invalid("the end has not been received; read to it first".into()));
        }
        self.next_frame(2).await.map(drop)
    }

    /// Reads until `partial` holds `len` bytes.
    async fn fill(&mut self, len: usize) -> io::Result<()> {
        while let left @ 1.. = len - self.partial.len() {
            self.partial.reserve(left.min(FIRST_RESERVATION));
            if (&mut self.source).take(left as u64).read_buf(&mut self.partial).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(())
    }

    fn end_frame(&mut self) {
        self.partial.clear();
        self.frame = None;
    }

    /// The message or datagram that is being read, or `None` once `ends` end frames have come.
    async fn next_frame(&mut self, ends: u8) -> Result<Option<Header>, Error> {
        self.verdict().await?;
        while self.ends < ends {
            match self.frame {
                None => {
                    self.fill(HEADER_LEN).await?;
                    self.frame = Some(Header::parse(std::array::from_fn(|at| self.partial[at]))?);
                    self.partial.clear();
                }
                Some(Header { kind: Kind::End, .. }) => {
                    (self.frame, self.ends) = (None, self.ends + 1)
                }
                Some(Header { kind: Kind::Reset, len, .. }) => {
                    self.fill(len).await?;
                    return Err(Error::Reset(String::from_utf8_lossy(&self.partial).into_owned()));
                }
                frame => return Ok(frame),
            }
        }
        Ok(None)
    }

    async fn read_bytes(&mut self, out: &mut ReadBuf<'_>) -> Result<(), Error> {
        while out.remaining() > 0
            && let Some(header) = self.next_frame(1).await?
        {
            if header.kind == Kind::Datagram || header.len == 0 {
                self.fill(header.len).await?;
                self.end_frame();
                continue;
            }
            // Only a `receive` that was cancelled leaves bytes in `partial`.
            let mut len = self.partial.len().min(out.remaining());
            out.put_slice(self.partial.drain(..len).as_slice());
            if len == 0 {
                len = (&mut self.source).take(header.len as u64).read_buf(out).await?;
            }
            if len == 0 {
                return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
            }
            self.frame = (len < header.len).then_some(Header { len: header.len - len, ..header });
            break;
        }
        Ok(())
    }
}

impl AsyncRead for Receiver {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        out: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        pin!(self.read_bytes(out)).poll(cx).map_err(Into::into)
    }
}
