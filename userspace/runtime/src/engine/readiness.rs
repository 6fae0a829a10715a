use std::io;
use std::os::fd::AsFd;
use tokio::net::unix::pipe::Receiver;

/// Lets a task wait for any descriptor. tokio's pipe type is used only because `AsyncFd` needs `unsafe`.
pub(crate) struct Readiness(Receiver);

impl Readiness {
    pub fn new(descriptor: impl AsFd) -> io::Result<Self> {
        Receiver::from_owned_fd_unchecked(descriptor.as_fd().try_clone_to_owned()?).map(Self)
    }

    /// Waits for news since the last call. The caller must then read all that there is.
    pub async fn changed(&self) -> io::Result<()> {
        self.0.readable().await?;
        let _ = self.0.try_io(|| Err::<(), _>(io::ErrorKind::WouldBlock.into()));
        Ok(())
    }
}
