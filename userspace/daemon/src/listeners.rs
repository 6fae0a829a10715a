//! Binds the daemon's ports. At boot a name may not resolve yet, and an address may be absent.

use crate::config::{ProxyTable, StreamAddress};
use crate::process::{BACKLOG, SocketFile, bind_for_group};
use anyhow::{Context, Result, anyhow};
use minimalt_directory::Place;
use minimalt_io::allow_absent_address;
use minimalt_io::handover::Descriptor;
use minimalt_runtime::engine::bind_tcp;
use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Domain, Socket, Type};
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, UdpSocket};
use std::path::{Path, PathBuf};
use std::rc::{Rc, Weak};
use std::time::Duration;
use tokio::net::TcpListener;

const RETRY_PAUSE: Duration = Duration::from_millis(500);
/// The kernel grants at most `net.core.rmem_max`.
const UDP_RECEIVE_BUFFER: usize = 4 << 20;

pub fn is_absent(address: SocketAddr) -> bool {
    let mut any_port = address;
    any_port.set_port(0);
    UdpSocket::bind(any_port).is_err_and(|error| error.kind() == ErrorKind::AddrNotAvailable)
}

fn warn_if_absent(key: &str, address: SocketAddr) {
    if is_absent(address) {
        tracing::warn!(
            "`{key}`: this host does not have {}; it will be served once it does",
            address.ip()
        );
    }
}

/// It starts no thread, so it can run before privileges are dropped.
pub async fn wait_for_address(key: &str, place: &Place) -> SocketAddr {
    let mut has_warned = false;
    loop {
        match place.resolve_one_blocking() {
            Ok(address) => {
                warn_if_absent(key, address);
                return address;
            }
            Err(error) if !std::mem::replace(&mut has_warned, true) => {
                tracing::warn!("`{key}`: cannot resolve {place}, and waiting for it: {error}");
            }
            Err(_) => {}
        }
        tokio::time::sleep(RETRY_PAUSE).await;
    }
}

/// Its file, if it has one, is removed with it.
pub struct Listener {
    pub socket: Socket,
    path: Option<PathBuf>,
    /// `None` while the file is another daemon's.
    file: Cell<Option<SocketFile>>,
}

/// Every socket that local programs or TCP peers call, by a key that says what it is for. A
/// successor takes them over, so that no caller finds one closed.
pub struct Listeners {
    open: RefCell<BTreeMap<String, Weak<Listener>>>,
    inherited: RefCell<BTreeMap<String, Descriptor<Socket>>>,
    group: Option<String>,
}

impl Listeners {
    /// `group` may use the Unix sockets.
    pub fn new(group: Option<String>, inherited: BTreeMap<String, Descriptor<Socket>>) -> Rc<Self> {
        Rc::new(Self { open: RefCell::default(), inherited: inherited.into(), group })
    }

    fn get_or_bind(
        &self,
        key: String,
        path: Option<&Path>,
        bind: impl FnOnce() -> Result<(Socket, Option<SocketFile>)>,
    ) -> Result<Rc<Listener>> {
        let mut open = self.open.borrow_mut();
        open.retain(|_, listener| listener.strong_count() > 0);
        if let Some(listener) = open.get(&key).and_then(Weak::upgrade) {
            return Ok(listener);
        }
        let inherited = self.inherited.borrow_mut().remove(&key);
        let (socket, file) = inherited.map_or_else(bind, |socket| Ok((socket.0, None)))?;
        let listener = Rc::new(Listener { socket, path: path.map(Into::into), file: file.into() });
        open.insert(key, Rc::downgrade(&listener));
        Ok(listener)
    }

    fn bind_unix(&self, key: String, path: &Path) -> Result<Rc<Listener>> {
        let bind = || {
            bind_for_group(path, self.group.as_deref()).map(|(socket, file)| (socket, Some(file)))
        };
        self.get_or_bind(key, Some(path), bind)
    }

    pub fn api(&self, path: &Path) -> Result<Rc<Listener>> {
        self.bind_unix("api".into(), path)
    }

    /// For a `[forward]` or `[socks]`.
    pub fn for_table(&self, ProxyTable { name, listen, .. }: &ProxyTable) -> Result<Rc<Listener>> {
        let key = listen.to_string();
        let bind = |place: &Place, bind: fn(SocketAddr) -> io::Result<Socket>| {
            self.get_or_bind(key.clone(), None, || {
                let address = place.resolve_one_blocking()?;
                warn_if_absent(name, address);
                bind(address).map(|socket| (socket, None)).map_err(|error| {
                    let fix = match error.kind() {
                        ErrorKind::PermissionDenied => "a port below 1024 can be added only by a take-over or a restart, with CAP_NET_BIND_SERVICE",
                        ErrorKind::AddrInUse => "choose another address or port; if a table has this one, remove that in a reload of its own",
                        _ => "choose another address or port",
                    };
                    anyhow!("cannot listen on {listen}: {error}\n  fix: {fix}")
                })
            })
        };
        let bound = match listen {
            StreamAddress::Tcp(place) => bind(place, bind_for_programs),
            StreamAddress::Udp(place) => bind(place, |address| bind_udp(address, true)),
            StreamAddress::Unix(path) => self.bind_unix(key.clone(), path),
        };
        bound.with_context(|| format!("[{name}]"))
    }

    pub fn copies(&self) -> io::Result<BTreeMap<String, Descriptor<Socket>>> {
        let open = self.open.borrow();
        let live = open.iter().filter_map(|(key, listener)| Some((key, listener.upgrade()?)));
        live.map(|(key, it)| Ok((key.clone(), Descriptor(it.socket.try_clone()?)))).collect()
    }

    /// Once the predecessor has gone: its files are now ours to remove, and those of the sockets that
    /// nothing here uses go at once.
    pub fn own_files(&self) {
        for listener in self.open.borrow().values().filter_map(Weak::upgrade) {
            let owned = listener.file.take().or_else(|| listener.path.clone().map(SocketFile));
            listener.file.set(owned);
        }
        for Descriptor(unused) in self.inherited.take().into_values() {
            drop(
                unused
                    .local_addr()
                    .map(|address| address.as_pathname().map(|path| SocketFile(path.into()))),
            );
        }
    }
}

/// Until both ends are clean, any close is a RST. Accepted sockets inherit that from their listener.
fn bind_for_programs(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::from(bind_tcp(address)?);
    socket.set_tcp_nodelay(true)?;
    socket.set_linger(Some(Duration::ZERO))?;
    socket.listen(BACKLOG).map(|()| socket)
}

/// A TCP listener that is bound at once if its name resolves, and otherwise when it does.
pub struct LateListener {
    key: &'static str,
    place: Place,
    listeners: Rc<Listeners>,
    bound: Option<Rc<Listener>>,
}

impl LateListener {
    pub fn bind(listeners: &Rc<Listeners>, key: &'static str, place: Place) -> Result<Self> {
        let mut late = Self { key, place, listeners: listeners.clone(), bound: None };
        match late.place.resolve_one_blocking() {
            Ok(address) => late.bind_to(address)?,
            Err(error) => {
                tracing::warn!(
                    "`{key}`: cannot resolve {}, and will keep trying: {error}",
                    late.place
                );
            }
        }
        Ok(late)
    }

    fn bind_to(&mut self, address: SocketAddr) -> Result<()> {
        let key = self.key;
        warn_if_absent(key, address);
        let bound = self.listeners.get_or_bind(format!("{key} {address}"), None, || {
            Ok((bind_tcp(address)?.into(), None))
        });
        self.bound = Some(bound.with_context(|| format!("{key}: cannot listen on {address}"))?);
        Ok(())
    }

    /// Keep `self` for as long as the result is in use.
    pub async fn ready(&mut self) -> TcpListener {
        let mut has_warned = false;
        loop {
            let watch = |bound: &Rc<Listener>| {
                TcpListener::from_std(bound.socket.try_clone().ok()?.into()).ok()
            };
            if let Some(listener) = self.bound.as_ref().and_then(watch) {
                return listener;
            }
            tokio::time::sleep(RETRY_PAUSE).await;
            if let Ok(Err(error)) =
                self.place.resolve_one().await.map(|address| self.bind_to(address))
                && !std::mem::replace(&mut has_warned, true)
            {
                tracing::warn!("{error:#}")
            }
        }
    }
}

/// For a `UdpListener`.
pub fn bind_udp(address: SocketAddr, may_be_absent: bool) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM.nonblocking(), None)?;
    if may_be_absent {
        allow_absent_address(&socket, address)?;
    }
    socket.set_recv_buffer_size(UDP_RECEIVE_BUFFER)?;
    match address {
        SocketAddr::V4(_) => setsockopt(&socket, sockopt::Ipv4PacketInfo, &true)?,
        // This reports IPv4 too, as mapped addresses.
        SocketAddr::V6(_) => setsockopt(&socket, sockopt::Ipv6RecvPacketInfo, &true)?,
    }
    socket.bind(&address.into()).map(|()| socket)
}
