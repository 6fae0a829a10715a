//! The servers under flood, each with its honest clients. All listen on one port.

use super::honest::DEADLINE;
use crate::bench::{Service, TCP_PORT, Tunnelled, Way, make_certificate};
use crate::wireguard::Device;
use anyhow::{Result, ensure};
use minimalt_flood::{CROWD, first_packet, random_key};
use minimalt_lab::{
    Datapath, INTERFACE, Lab, Namespace, PATIENCE, PORT, Process, SERVER, wait_for,
};
use minimalt_proto::wire::header::KnockKey;
use socket2::{SockAddr, Socket};
use std::any::Any;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

pub const CALLERS: usize = 16;
/// Different first packets in a flood of handshakes.
const HANDSHAKES: usize = 512;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Kind {
    Xdp,
    Udp,
    Quinn,
    WireguardGo,
}

pub struct Programs<'a> {
    pub daemon: &'a Path,
    pub peers: &'a Path,
    pub wireguard: &'a Path,
}

struct Client {
    way: Way,
    /// A device keeps its session, so it is given its peer anew before each call.
    wireguard: Option<(Device, String)>,
}

pub struct Server {
    /// One for each caller, and one for the established connection.
    clients: Vec<Client>,
    /// First packets from a stranger who knows the server's public key.
    pub handshakes: Vec<Vec<u8>>,
    _running: Box<dyn Any + Send + Sync>,
}

impl Server {
    fn new(way: &Way, handshakes: Vec<Vec<u8>>, running: impl Any + Send + Sync) -> Self {
        let clients = (0..=CALLERS).map(|_| Client { way: way.clone(), wireguard: None }).collect();
        Self { clients, handshakes, _running: Box::new(running) }
    }

    pub fn established(&self) -> Result<Socket> {
        self.clients[CALLERS].way.open(Some(PATIENCE))
    }

    /// A handshake and one exchange.
    pub fn time_new_tunnel(&self, caller: usize) -> Result<Duration> {
        let Client { way, wireguard } = &self.clients[caller];
        if let Some((device, peer)) = wireguard {
            device.set(&format!("replace_peers=true\n{peer}"))?;
        }
        let started = Instant::now();
        let connection = way.open(Some(DEADLINE))?;
        let took = started.elapsed();
        // A TCP connection that lingered would start the next handshake ahead of the clock.
        connection.set_linger(Some(Duration::ZERO))?;
        Ok(took)
    }
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Xdp => "minimalt, XDP",
            Self::Udp => "minimalt, UDP",
            Self::Quinn => "quinn, retry",
            Self::WireguardGo => "wireguard-go",
        }
    }

    pub fn start(self, lab: &Lab, programs: &Programs) -> Result<Server> {
        match self {
            Self::Xdp => minimalt(lab, programs.daemon, Datapath::Xdp),
            Self::Udp => minimalt(lab, programs.daemon, Datapath::Udp),
            Self::Quinn => quinn(lab, programs.peers),
            Self::WireguardGo => wireguard(lab, programs.wireguard),
        }
    }
}

fn minimalt(lab: &Lab, binary: &Path, datapath: Datapath) -> Result<Server> {
    let pair = Tunnelled::start(lab, binary, datapath, "")?;
    let knock = KnockKey::of(&pair.server.key.parse()?);
    let handshakes = (0..HANDSHAKES).map(|_| first_packet(&knock, random_key(), 0, None)).collect();
    Ok(Server::new(&pair.way(true)?, handshakes, pair))
}

/// What a real client sends, once `provoke` has pointed it at an address that never answers.
fn first_packets<T>(
    lab: &Lab,
    count: usize,
    mut provoke: impl FnMut(SocketAddr) -> Result<T>,
) -> Result<Vec<Vec<u8>>> {
    let socket = lab.client.enter(|| UdpSocket::bind((Ipv4Addr::LOCALHOST, PORT)))?;
    socket.set_read_timeout(Some(PATIENCE))?;
    let capture = |_| {
        let (_held, mut packet) = (provoke(socket.local_addr()?)?, vec![0; 1500]);
        let len = socket.recv(&mut packet)?;
        Ok(packet[..len].to_vec())
    };
    (0..count).map(capture).collect()
}

fn quinn(lab: &Lab, program: &Path) -> Result<Server> {
    make_certificate(lab)?;
    let start = |namespace: &Namespace, role, address: Ipv4Addr| {
        let mut command = namespace.command(program);
        command.args([role, "quic", "full", &format!("{address}:{PORT}")]).arg(lab.path(""));
        let mut end = Process::spawn(&mut command, &lab.path(&format!("{role}-{address}.log")))?;
        wait_for("quinn", || end.has_exited() || end.log().contains("listening"))?;
        ensure!(!end.has_exited(), "quinn exited: {}", end.log());
        Ok(end)
    };
    let (stranger, path) =
        (start(&lab.client, "bridge", Ipv4Addr::LOCALHOST)?, lab.path("quic.sock"));
    let handshakes = first_packets(lab, HANDSHAKES, |_| Ok(UnixStream::connect(&path)?))?;
    drop(stranger);
    std::fs::remove_file(&path)?;
    let ends = (start(&lab.server, "retry", SERVER)?, start(&lab.client, "bridge", SERVER)?);
    Ok(Server::new(&Way { address: SockAddr::unix(path)?, line: String::new() }, handshakes, ends))
}

/// Each client has an outer address of its own, since a server under load limits each source.
fn wireguard(lab: &Lab, program: &Path) -> Result<Server> {
    let far = Device::start((lab, &lab.server), program, "far", (PORT, "192.168.255.1/16"))?;
    let client = |number: u8| {
        let [near_inner, far_inner] = [2, 1].map(|host| Ipv4Addr::new(192, 168, number, host));
        let [source, outer] = [CROWD, SERVER]
            .map(|first| Ipv4Addr::from_bits(first.to_bits() + 1 + u32::from(number)));
        lab.server.run(&format!("ip addr add {outer} dev lo; ip addr add {far_inner} dev far"))?;
        lab.client.run(&format!(
            "ip route add {outer} via {SERVER} dev {INTERFACE} onlink src {source}"
        ))?;
        let (name, inner) = (format!("near{number}"), format!("{near_inner}/24"));
        let near = Device::start((lab, &lab.client), program, &name, (0, &inner))?;
        let peer = far.as_peer(far_inner, Some((outer, PORT).into()));
        far.set(&near.as_peer(near_inner, None)).and_then(|()| near.set(&peer))?;
        Ok(Client { way: Way::tcp((far_inner, TCP_PORT)), wireguard: Some((near, peer)) })
    };
    let clients = (0..=CALLERS as u8).map(client).collect::<Result<_>>()?;
    let stranger = Device::start((lab, &lab.client), program, "stranger", (0, "192.168.254.2/32"))?;
    let handshakes = first_packets(lab, HANDSHAKES, |address| {
        let peer = far.as_peer(Ipv4Addr::new(192, 168, 254, 1), Some(address));
        stranger.set(&format!("replace_peers=true\n{peer}persistent_keepalive_interval=25\n"))
    })?;
    let service =
        Service::start(&lab.server, &SocketAddr::from((Ipv4Addr::UNSPECIFIED, TCP_PORT)).into())?;
    Ok(Server { clients, handshakes, _running: Box::new((far, service)) })
}
