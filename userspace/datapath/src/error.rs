//! What went wrong in setting the datapath up, and what mends it.

use std::io;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{problem}\n  fix: {fix}")]
pub struct SetupError {
    pub problem: String,
    pub fix: String,
    /// The want of descriptors or memory, which may end with no change to the device.
    pub is_passing: bool,
}

fn is_passing(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::EAGAIN))
}

impl SetupError {
    pub(crate) fn new(problem: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { problem: problem.into(), fix: fix.into(), is_passing: false }
    }

    /// For a step of XDP or AF_XDP that the kernel refused.
    pub(crate) fn refused(action: &str, error: &io::Error) -> Self {
        let fix = match (error.kind(), error.raw_os_error()) {
            (io::ErrorKind::PermissionDenied, _) => {
                "run as root, or with CAP_BPF, CAP_NET_ADMIN, CAP_NET_RAW, CAP_PERFMON and CAP_IPC_LOCK"
            }
            (io::ErrorKind::ResourceBusy | io::ErrorKind::AlreadyExists, _) => {
                "another XDP program or socket has the interface; `minimalt check` tells whether it can be shared. Stop it"
            }
            (io::ErrorKind::BrokenPipe, _) => "restart the daemon",
            (_, Some(libc::ENOBUFS | libc::ENOMEM)) => {
                "raise the memlock limit, or grant CAP_IPC_LOCK"
            }
            (_, Some(libc::EMFILE | libc::ENFILE)) => "raise the limit on open files",
            (_, Some(libc::EOPNOTSUPP)) => "the driver lacks this mode; choose another",
            (_, Some(libc::EINVAL | libc::ERANGE | libc::ENOSPC)) => {
                "see what the driver says in `dmesg`; it may want an MTU of 1500, LRO off, or other queue counts (ethtool -L)"
            }
            _ => "use a newer kernel",
        };
        let refused = Self::new(
            format!("cannot {action}: {error}"),
            format!("{fix}, or set datapath = \"udp\""),
        );
        Self { is_passing: is_passing(error), ..refused }
    }

    pub fn cannot_listen(address: std::net::SocketAddr, error: &io::Error) -> Self {
        let fix = match error.kind() {
            io::ErrorKind::AddrInUse => "stop what has the port, or change `listen`",
            io::ErrorKind::PermissionDenied => {
                "use a port above 1023, or grant CAP_NET_BIND_SERVICE"
            }
            _ => "set `listen` to an address of this host",
        };
        Self::new(format!("cannot listen on {address}: {error}"), fix)
    }

    /// As the status and the log have it.
    pub fn on_one_line(&self) -> String {
        format!("{} (fix: {})", self.problem, self.fix)
    }
}

impl From<io::Error> for SetupError {
    fn from(error: io::Error) -> Self {
        let (problem, fix) = (
            format!("cannot set up the datapath: {error}"),
            "check the limits on memory and open files",
        );
        Self { is_passing: is_passing(&error), ..Self::new(problem, fix) }
    }
}
