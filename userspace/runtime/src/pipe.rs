//! Joins a [`Connection`] to the worker. It speaks the frames of the daemon's socket, in memory.

use crate::driver::Driver;
use crate::engine::{Core, FrameWriter, Plaintext, explained_refusal, refusal_for};
use crate::handles::{Handle, Handles};
use minimalt_proto::{
    ConnectionKey, Delivery, Endpoint, Framing, Identity, Incoming, ResetCode, SendState, SessionId,
};
use minimalt_rpc::frame::{HEADER_LEN, Header, Kind, MAX_PAYLOAD};
use minimalt_rpc::{
    Code, Connection, Error, Fields, FrameSink, FrameSource, Receiver, Refusal, Sender,
};
use std::convert::Infallible;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;
use tokio::io::{AsyncRead, BufReader, ReadBuf};

/// Each connection zeroes one. Longer reads bypass it.
const READ_BUFFER: usize = 1024;
/// Bytes of datagrams that leave the worker's queue at once.
const DATAGRAM_BATCH: usize = 64 * 1024;

/// What a connection's receiver is told first.
pub(crate) enum Opening {
    /// With the session, once the server has accepted.
    Calling(Identity, SessionId),
    Accepted(Incoming),
}

impl Opening {
    pub fn fields(&self) -> Fields {
        match self {
            Self::Calling(server, session) => Fields::connected(server, session),
            Self::Accepted(Incoming { user, session, peer, .. }) => {
                Fields::accepted(*user, session, peer)
            }
        }
    }
}

struct Sink {
    driver: Arc<Driver>,
    key: ConnectionKey,
    frames: FrameWriter,
}

struct Source {
    driver: Arc<Driver>,
    key: ConnectionKey,
    opening: Opening,
    output: Output,
}

#[derive(Default)]
struct Output {
    /// Datagrams and end frames, which are not in the stream.
    pending: Plaintext,
    ends_given: u8,
}

pub(crate) fn stopped() -> Error {
    Code::Busy.because("the endpoint is closed").into()
}

impl Handles {
    pub fn insert(
        &mut self,
        core: &mut Core<Infallible>,
        key: ConnectionKey,
        datagrams: bool,
        max_delay: Duration,
    ) {
        core.endpoint.set_max_delay(key, max_delay);
        self.connections.insert(key, Handle { takes_datagrams: datagrams, ..Handle::default() });
    }
}

/// `key` must have been given to [`Handles::insert`].
pub(crate) fn connection(
    driver: &Arc<Driver>,
    key: ConnectionKey,
    opening: Opening,
    datagrams: bool,
) -> Connection {
    let source = Source { driver: driver.clone(), key, opening, output: Output::default() };
    Connection {
        sender: Sender::new(Sink {
            driver: driver.clone(),
            key,
            frames: FrameWriter::new(datagrams),
        }),
        receiver: Receiver::from_source(BufReader::with_capacity(READ_BUFFER, source)),
    }
}

fn check(driver: &Driver, endpoint: &Endpoint, key: ConnectionKey) -> Result<(), Error> {
    match endpoint.status(key) {
        status if status.failure.is_none() && driver.has_stopped() => {
            Err(Error::Reset("the endpoint is closed".into()))
        }
        status => match (status.failure, status.session) {
            (None, _) => Ok(()),
            (Some(failure), None) => Err(refusal_for(failure).into()),
            (Some(failure), Some(_)) => Err(Error::Reset(failure.to_string())),
        },
    }
}

fn poll_space(
    handle: &mut Handle,
    endpoint: &mut Endpoint,
    key: ConnectionKey,
    cx: &Context,
) -> Poll<usize> {
    let space = endpoint.poll_send_space(key);
    handle.writer = (space == 0).then(|| cx.waker().clone());
    if space == 0 { Poll::Pending } else { Poll::Ready(space) }
}

impl FrameSink for Sink {
    fn poll_room(&mut self, cx: &mut Context) -> Poll<io::Result<usize>> {
        self.driver.with(|handles, Core { endpoint, .. }| {
            check(&self.driver, endpoint, self.key)?;
            let space = ready!(poll_space(handles.get(self.key), endpoint, self.key, cx));
            Poll::Ready(Ok((space - HEADER_LEN).min(MAX_PAYLOAD)))
        })
    }

    fn poll_write(&mut self, cx: &mut Context, slices: &[IoSlice]) -> Poll<io::Result<usize>> {
        // Datagrams never wait for room, and a task that sends nothing else must still let the driver run.
        ready!(tokio::task::coop::poll_proceed(cx)).made_progress();
        let Self { driver, key, frames } = self;
        let kind = slices[0].first().copied().filter(|_| frames.parser.is_between_frames());
        driver.with(|handles, Core { endpoint, .. }| {
            check(driver, endpoint, *key)?;
            let (handle, mut written) = (handles.get(*key), 0);
            let needs_room =
                !handle.finished && kind.is_none_or(|kind| kind == Kind::Message as u8);
            let room = if needs_room {
                ready!(poll_space(handle, endpoint, *key, cx))
            } else {
                usize::MAX
            };
            for slice in slices {
                let len = slice.len().min(room - written);
                if let Err(reason) = frames.write(endpoint, *key, &slice[..len]) {
                    endpoint.reset(*key, ResetCode::Aborted);
                    if kind != Some(Kind::Reset as u8) {
                        return Poll::Ready(Err(Error::Invalid(reason).into()));
                    }
                }
                written += len;
            }
            if frames.parser.has_ended() {
                handle.finished = true;
                handle.wake();
            }
            Poll::Ready(Ok(written))
        })
    }

    fn abort(&mut self) {
        self.driver.with(|_, core| core.endpoint.reset(self.key, ResetCode::Aborted));
    }
}

impl Drop for Sink {
    fn drop(&mut self) {
        self.driver.with(|handles, core| {
            handles.get(self.key).sender_dropped = true;
            handles.close_if_done(core, self.key);
        });
    }
}

impl Output {
    /// Copies the stream to `out`, and queues what is to follow it.
    fn refill(
        &mut self,
        handle: &Handle,
        endpoint: &mut Endpoint,
        key: ConnectionKey,
        out: &mut ReadBuf,
    ) {
        let ends = match self.ends_given {
            0 => self.deliver(handle, endpoint, key, out),
            1 => {
                handle.finished
                    && endpoint.status(key).failure.is_none()
                    && endpoint.poll_flush(key) == SendState::Flushed
            }
            _ => false,
        };
        if ends {
            self.pending.push(&Header::END.encode());
            self.ends_given += 1;
        }
    }

    /// True at the peer's end, once the datagrams that came before it are delivered too.
    fn deliver(
        &mut self,
        handle: &Handle,
        endpoint: &mut Endpoint,
        key: ConnectionKey,
        out: &mut ReadBuf,
    ) -> bool {
        let delivery = endpoint.deliver(key, Framing::Framed, |slices| {
            let room = out.remaining();
            slices
                .iter()
                .for_each(|slice| out.put_slice(&slice[..slice.len().min(out.remaining())]));
            room - out.remaining()
        });
        let mut batch = Vec::new();
        if handle.takes_datagrams && endpoint.is_between_messages(key) {
            endpoint.take_datagrams(key, |function, payload| {
                let header = Header { kind: Kind::Datagram, function, len: payload.len() };
                let fits = batch.len() < DATAGRAM_BATCH;
                if fits {
                    batch.extend(header.encode());
                    batch.extend(payload);
                }
                fits
            });
        }
        self.pending = batch.into();
        delivery == Delivery::End && self.pending.is_empty()
    }
}

impl FrameSource for Source {
    fn poll_verdict(&mut self, cx: &mut Context) -> Poll<Result<(), Refusal>> {
        let Self { driver, key, opening: Opening::Calling(server, session), .. } = self else {
            return Poll::Ready(Ok(()));
        };
        driver.with(|handles, Core { endpoint, .. }| {
            let status = endpoint.status(*key);
            match (status.session, status.failure) {
                (Some(accepted), _) => *session = accepted,
                (None, Some(why)) => Err(explained_refusal(endpoint, why, Some(*server)))?,
                (None, None) if driver.has_stopped() => Err(Refusal::unanswered())?,
                (None, None) => {
                    handles.get(*key).reader = Some(cx.waker().clone());
                    return Poll::Pending;
                }
            }
            Poll::Ready(Ok(()))
        })
    }

    fn fields(&self) -> Fields {
        self.opening.fields()
    }
}

impl AsyncRead for Source {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        out: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let (Self { driver, key, output, .. }, room) = (&mut *self, out.remaining());
        if output.pending.is_empty() {
            ready!(driver.with(|handles, Core { endpoint, .. }| {
                let handle = handles.get(*key);
                output.refill(handle, endpoint, *key, out);
                if out.remaining() < room || !output.pending.is_empty() {
                    return Poll::Ready(Ok(()));
                }
                check(driver, endpoint, *key)?;
                handle.reader = Some(cx.waker().clone());
                Poll::<Result<(), Error>>::Pending
            }))?;
        }
        let len = output.pending.bytes().len().min(out.remaining());
        out.put_slice(&output.pending.bytes()[..len]);
        output.pending.consume(len);
        Poll::Ready(Ok(()))
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        self.driver.with(|handles, core| {
            handles.get(self.key).receiver_dropped = true;
            handles.close_if_done(core, self.key);
        });
    }
}
