//! What went wrong in setting up the datapath, and how to fix it.

use std::io;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{problem}\n  fix: {fix}")]
pub struct SetupError {
    pub problem: String,
    pub fix: String,
    /// A later try may succeed with no change by the user.
    pub is_transient: bool,
}

impl SetupError {
    pub fn new(problem: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { problem: problem.into(), fix: fix.into(), is_transient: false }
    }

    /// Transient if `cause` is a lack of descriptors or memory.
    pub fn caused_by(self, cause: &io::Error) -> Self {
        let transient = [libc::EMFILE, libc::ENFILE, libc::ENOMEM, libc::EAGAIN].map(Some);
        Self { is_transient: transient.contains(&cause.raw_os_error()), ..self }
    }

    pub fn cannot_listen(address: std::net::SocketAddr, error: &io::Error) -> Self {
        let fix = match error.kind() {
            io::ErrorKind::AddrInUse => "stop what has the port, or listen on another",
            io::ErrorKind::PermissionDenied => {
                "use a port above 1023, or grant CAP_NET_BIND_SERVICE"
            }
            _ => "listen on an address of this host",
        };
        Self::new(format!("cannot listen on {address}: {error}"), fix)
    }

    /// For the status and the log.
    pub fn on_one_line(&self) -> String {
        format!("{} (fix: {})", self.problem, self.fix)
    }
}

impl From<io::Error> for SetupError {
    fn from(error: io::Error) -> Self {
        let problem = format!("cannot set up the datapath: {error}");
        Self::new(problem, "check the limits on memory and open files").caused_by(&error)
    }
}
