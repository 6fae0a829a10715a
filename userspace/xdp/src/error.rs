//! Explains the errors of the kernel and of aya.

use minimalt_io::SetupError;
use std::error::Error;
use std::io;

/// For a step of XDP or AF_XDP that the kernel refused.
pub(crate) fn refused(action: &str, error: &io::Error) -> SetupError {
    let fix = match (error.kind(), error.raw_os_error()) {
        (io::ErrorKind::PermissionDenied, _) => {
            "run as root, or with CAP_BPF, CAP_NET_ADMIN, CAP_NET_RAW, CAP_PERFMON and CAP_IPC_LOCK"
        }
        (io::ErrorKind::ResourceBusy | io::ErrorKind::AlreadyExists, _) => {
            "another XDP program or socket has the interface; `minimalt check` tells whether it can be shared. Stop it"
        }
        (io::ErrorKind::BrokenPipe, _) => "restart the daemon",
        (_, Some(libc::ENOBUFS | libc::ENOMEM)) => "raise the memlock limit, or grant CAP_IPC_LOCK",
        (_, Some(libc::EMFILE | libc::ENFILE)) => "raise the limit on open files",
        (_, Some(libc::EOPNOTSUPP)) => "the driver lacks this mode; choose another",
        (_, Some(libc::EINVAL | libc::ERANGE | libc::ENOSPC)) => {
            "see what the driver says in `dmesg`; it may want an MTU of 1500, LRO off, or other queue counts (ethtool -L)"
        }
        _ => "use a newer kernel",
    };
    let fix = format!("{fix}, or set datapath = \"udp\"");
    SetupError::new(format!("cannot {action}: {error}"), fix).caused_by(error)
}

/// Keeps the kind of the system call's error, and the whole chain of causes as text.
pub(crate) fn flatten(error: impl Error + 'static) -> io::Error {
    let chain = || std::iter::successors(Some(&error as &dyn Error), |error| (*error).source());
    let cause = chain().find_map(|error| error.downcast_ref::<io::Error>());
    let text: Vec<_> = chain().map(ToString::to_string).collect();
    io::Error::new(cause.map_or(io::ErrorKind::Other, io::Error::kind), text.join(": "))
}
