//! Makes plain TCP connections, and recognises one that nftables turns back to us.

use foldhash::HashSet;
use parking_lot::Mutex;
use socket2::SockRef;
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::timeout;

/// For a name's lookup, and for each of its addresses.
const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_ADDRESSES: usize = 4;

/// Until both ends are clean, any close is a RST, even that of a process that is killed. Accepted
/// sockets inherit that from their listener.
pub fn tcp_socket(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_nodelay(true)?;
    SockRef::from(&socket).set_linger(Some(Duration::ZERO))?;
    Ok(socket)
}

/// The source and destination of each connection that is open.
#[derive(Default, Clone)]
pub struct Dialler(Arc<Mutex<HashSet<[SocketAddr; 2]>>>);

pub struct Dialled {
    pub stream: TcpStream,
    _entry: Entry,
}

struct Entry(Dialler, [SocketAddr; 2]);

impl Drop for Entry {
    fn drop(&mut self) {
        self.0.0.lock().remove(&self.1);
    }
}

/// Without the scope or the mapping that one end's socket may add.
fn bare(ends: [SocketAddr; 2]) -> [SocketAddr; 2] {
    ends.map(|end| SocketAddr::new(end.ip().to_canonical(), end.port()))
}

impl Dialler {
    pub fn made(&self, source: SocketAddr, destination: SocketAddr) -> bool {
        self.0.lock().contains(&bare([source, destination]))
    }

    pub async fn dial(&self, address: SocketAddr) -> io::Result<Dialled> {
        let socket = tcp_socket(address)?;
        // Begun by hand, so that its source is on record before this thread can accept it.
        match SockRef::from(&socket).connect(&address.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => return Err(error),
            _ => {}
        }
        let entry = Entry(self.clone(), bare([socket.local_addr()?, address]));
        self.0.lock().insert(entry.1);
        let stream = TcpStream::from_std(socket.as_fd().try_clone_to_owned()?.into())?;
        timeout(TIMEOUT, stream.writable()).await??;
        match stream.take_error()? {
            Some(error) => Err(error),
            None => Ok(Dialled { stream, _entry: entry }),
        }
    }

    pub async fn dial_name(&self, host: &str, port: u16) -> io::Result<Dialled> {
        let mut failure = io::Error::other("the name has no address");
        for address in
            timeout(TIMEOUT, tokio::net::lookup_host((host, port))).await??.take(MAX_ADDRESSES)
        {
            match self.dial(address).await {
                Ok(dialled) => return Ok(dialled),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }
}
