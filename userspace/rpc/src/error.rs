use crate::{Code, Refusal};
use std::io::{self, ErrorKind};
use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "cannot reach the daemon at {path}: {cause}\n  fix: start `minimalt daemon`, or name its \
         socket with --socket or MINIMALT_SOCKET"
    )]
    NoDaemon { path: PathBuf, cause: io::Error },
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The connection did not end cleanly.
    #[error("{0}")]
    Reset(String),
    /// Nothing was sent.
    #[error("{0}")]
    Invalid(String),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        error.downcast().unwrap_or_else(|error| {
            Self::Reset(match error.kind() {
                ErrorKind::UnexpectedEof => "the connection was reset: the daemon closed it".into(),
                _ => format!("the connection was reset: {error}"),
            })
        })
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match &error {
            Error::NoDaemon { cause, .. } => cause.kind(),
            Error::Refused(Refusal { code: Code::Timeout, .. }) => ErrorKind::TimedOut,
            Error::Refused(Refusal { code: Code::UnknownOutcome, .. }) | Error::Reset(_) => {
                ErrorKind::ConnectionReset
            }
            Error::Refused(_) => ErrorKind::ConnectionRefused,
            Error::Invalid(_) => ErrorKind::InvalidInput,
        };
        Self::new(kind, error)
    }
}
