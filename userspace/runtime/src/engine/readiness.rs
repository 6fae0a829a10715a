use std::future::poll_fn;
use std::io;
use std::os::fd::AsFd;
use std::task::{Context, Poll, ready};
use tokio::net::unix::pipe::Receiver;

/// Lets a task wait for any descriptor. tokio's pipe type is used only because `AsyncFd` needs `unsafe`.
pub(crate) struct Readiness(Receiver);

impl Readiness {
    pub fn new(descriptor: impl AsFd) -> io::Result<Self> {
        Receiver::from_owned_fd_unchecked(descriptor.as_fd().try_clone_to_owned()?).map(Self)
    }

    /// Ready if there is news since the last time. The caller must then read all that there is.
    pub fn poll_changed(&self, cx: &mut Context) -> Poll<io::Result<()>> {
        ready!(self.0.poll_read_ready(cx))?;
        let _ = self.0.try_io(|| Err::<(), _>(io::ErrorKind::WouldBlock.into()));
        Poll::Ready(Ok(()))
    }

    pub async fn changed(&self) -> io::Result<()> {
        poll_fn(|cx| self.poll_changed(cx)).await
    }
}
