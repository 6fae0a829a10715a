//! The daemon as a process: its limits and socket file.

use anyhow::{Context, Result, bail};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use socket2::{Domain, SockAddr, Socket, Type};
use std::fs::{self, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

pub const BACKLOG: i32 = 4096;
const REPORT_SECONDS: u32 = 10;
const EXIT_INTERNAL_ERROR: i32 = 70;

pub fn raise_descriptor_limit() -> Result<()> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, most, most)?)
}

pub fn harden() -> Result<()> {
    // No core dumps, and no tracing by other processes of the same user.
    nix::sys::prctl::set_dumpable(false)?;
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        // The report waits for ever if nobody reads standard error.
        nix::unistd::alarm::set(REPORT_SECONDS);
        crate::logging::flush();
        report(panic);
        std::process::exit(EXIT_INTERNAL_ERROR);
    }));
    raise_descriptor_limit()
}

/// Removes the socket's name when dropped.
pub struct SocketFile(pub PathBuf);

impl SocketFile {
    /// Replaces a socket that a dead process left behind, and nothing else.
    pub fn bind(path: &Path) -> Result<(Socket, Self)> {
        Self::bind_with_mode(path, None)
    }

    fn bind_with_mode(path: &Path, mode: Option<u32>) -> Result<(Socket, Self)> {
        let name = path.display();
        if let Ok(found) = fs::symlink_metadata(path) {
            match UnixStream::connect(path) {
                Err(error)
                    if found.file_type().is_socket()
                        && error.kind() == ErrorKind::ConnectionRefused =>
                {
                    fs::remove_file(path)
                        .with_context(|| format!("cannot remove the stale socket {name}"))?;
                }
                Ok(_) => bail!(
                    "something already listens on {name}\n  fix: stop it, or choose another path"
                ),
                Err(_) => bail!("{name} is in the way\n  fix: remove it, or choose another path"),
            }
        }
        let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
        // Nobody can connect before it listens.
        let listen = || {
            socket.bind(&SockAddr::unix(path)?)?;
            mode.map(|mode| fs::set_permissions(path, Permissions::from_mode(mode))).transpose()?;
            socket.listen(BACKLOG)
        };
        listen().with_context(|| format!("cannot listen on {name}"))?;
        Ok((socket, Self(path.to_owned())))
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// A socket with no file, and its name for a client.
pub fn bind_private() -> Result<(Socket, PathBuf)> {
    let name = PathBuf::from(format!(
        "\0minimalt-{:032x}",
        u128::from_le_bytes(minimalt_sodium::random())
    ));
    let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
    socket.bind(&SockAddr::unix(&name)?).and_then(|()| socket.listen(BACKLOG))?;
    Ok((socket, name))
}

/// With mode 0660.
pub fn bind_for_group(path: &Path, group: Option<&str>) -> Result<(Socket, SocketFile)> {
    if let Some(folder) = path.parent() {
        fs::create_dir_all(folder)
            .with_context(|| format!("cannot create {}", folder.display()))?;
    }
    let bound = SocketFile::bind_with_mode(path, Some(0o660))?;
    if let Some(name) = group {
        let found = nix::unistd::Group::from_name(name)?.map(|group| group.gid.as_raw());
        let gid = found
            .or(name.parse().ok())
            .with_context(|| format!("socket_group: there is no group {name:?}"))?;
        std::os::unix::fs::chown(path, None, Some(gid))
            .with_context(|| format!("cannot give the socket to group {name}"))?;
    }
    Ok(bound)
}
