//! The stock programs that carry an unchanged application's TCP.

use super::driver::{Driver, Sockets};
use super::libraries::make_certificate;
use super::service::{LOCAL, Service, TCP_PORT};
use crate::wireguard::Device;
use anyhow::Result;
use minimalt_lab::{CLIENT, Lab, Namespace, Process, SERVER, wait_for};
use minimalt_workload::Way;
use std::fs;
use std::net::Ipv4Addr;
use std::path::Path;

const OUTER_PORT: u16 = 9200;
const STUNNEL: &str = "foreground = yes\nsyslog = no\ndebug = crit\n\
    socket = l:TCP_NODELAY=1\nsocket = r:TCP_NODELAY=1\n\
    [bench]\nsslVersionMin = TLSv1.3\nciphersuites = TLS_AES_128_GCM_SHA256\ncurves = X25519\n\
    sessionResume = yes\nTIMEOUTclose = 0\n";
/// With more callers than this it drops SYNs, and each then waits a second.
const SPIPED_BACKLOG: usize = 10;
/// The client's address inside the tunnel, and the server's.
const INNER: [Ipv4Addr; 2] = [Ipv4Addr::new(192, 168, 77, 2), Ipv4Addr::new(192, 168, 77, 1)];

fn driver(lab: &Lab, way: Way, ends: [Process; 2], service: Service) -> Result<Sockets> {
    let processes = ends.iter().map(Process::id).collect();
    let driver = Sockets::new(lab, way, ())
        .map_err(|error| error.context(ends.iter().map(Process::log).collect::<String>()))?;
    let mut driver = driver.keeping((ends, service));
    driver.processes = processes;
    Ok(driver)
}

/// Two proxies, with the service on the server's loopback.
fn proxies(lab: &Lab, program: &str, [client, server]: [&[&str]; 2]) -> Result<Sockets> {
    let start = |namespace: &Namespace, arguments, log| {
        let mut command = namespace.command(program);
        Process::spawn(command.args(arguments).current_dir(lab.path("")), &lab.path(log))
    };
    let service = Service::start(&lab.server, &LOCAL.into())?;
    let ends = [start(&lab.client, client, "near.log")?, start(&lab.server, server, "far.log")?];
    driver(lab, Way::tcp(LOCAL), ends, service)
}

pub(super) fn stunnel(lab: &Lab) -> Result<Box<dyn Driver>> {
    make_certificate(lab)?;
    let outer = format!("{SERVER}:{OUTER_PORT}");
    let client = format!(
        "client = yes\naccept = {LOCAL}\nconnect = {outer}\nverifyPeer = yes\nCAfile = cert.pem\n"
    );
    let server = format!("accept = {outer}\nconnect = {LOCAL}\ncert = cert.pem\nkey = key.pem\n");
    fs::write(lab.path("client.conf"), format!("{STUNNEL}{client}"))?;
    fs::write(lab.path("server.conf"), format!("{STUNNEL}{server}"))?;
    Ok(Box::new(proxies(lab, "stunnel", [&["client.conf"], &["server.conf"]])?))
}

pub(super) fn spiped(lab: &Lab, handshake: &str) -> Result<Box<dyn Driver>> {
    fs::write(lab.path("spiped.key"), minimalt_sodium::random::<32>())?;
    let (local, outer) =
        (format!("[{}]:{TCP_PORT}", LOCAL.ip()), format!("[{SERVER}]:{OUTER_PORT}"));
    let end = |direction, from, to| {
        [direction, "-s", from, "-t", to, handshake, "-F", "-R", "-n", "0", "-k", "spiped.key"]
    };
    let mut driver =
        proxies(lab, "spiped", [&end("-e", &local, &outer), &end("-d", &outer, &local)])?;
    driver.at_once = SPIPED_BACKLOG;
    Ok(Box::new(driver))
}

/// Without encryption. Each end serves one connection, in one process.
pub(super) fn socat(lab: &Lab) -> Result<([Process; 2], Service)> {
    let start = |namespace: &Namespace, port, to, log| {
        let (from, to) = (format!("TCP-LISTEN:{port},nodelay"), format!("TCP:{to},nodelay"));
        let log = lab.path(log);
        let socat =
            Process::spawn(namespace.command("socat").args(["-d", "-d", &from, &to]), &log)?;
        wait_for("socat", || socat.log().contains("listening on")).map(|()| socat)
    };
    let service = Service::start(&lab.server, &LOCAL.into())?;
    let far = start(&lab.server, OUTER_PORT, LOCAL, "far.log")?;
    Ok(([start(&lab.client, TCP_PORT, (SERVER, OUTER_PORT).into(), "near.log")?, far], service))
}

pub(super) fn wireguard(lab: &Lab, program: &Path) -> Result<Box<dyn Driver>> {
    let start = |namespace, name, inner| {
        Device::start((lab, namespace), program, name, (OUTER_PORT, &format!("{inner}/24")))
    };
    let (near, far) = (start(&lab.client, "near", INNER[0])?, start(&lab.server, "far", INNER[1])?);
    near.set(&far.as_peer(INNER[1], Some((SERVER, OUTER_PORT).into())))?;
    far.set(&near.as_peer(INNER[0], Some((CLIENT, OUTER_PORT).into())))?;
    let way = Way::tcp((INNER[1], TCP_PORT));
    let service = Service::start(&lab.server, &way.address)?;
    Ok(Box::new(driver(lab, way, [near.process, far.process], service)?))
}
