use anyhow::{Context, Result, ensure};
use minimalt_lab::{Daemon, Datapath, Lab, Offloads, Process, output, wait_for};
use std::fs;
use std::net::{SocketAddr, UdpSocket};
use std::path::Path;

const FILE_LEN: usize = 64 << 20;
const JUNK_PACKETS: u64 = 100;

pub fn run(binary: &Path) -> Result<()> {
    let (lab, datapath, listen) = if minimalt_lab::is_privileged() {
        println!("Two network namespaces on a veth pair, with the gate in XDP at both ends.");
        (Lab::direct(Offloads::Wire, 1)?, Datapath::Xdp, "10.77.0.1:7400")
    } else {
        println!("Without root there is no XDP, so this runs over loopback UDP.");
        (Lab::loopback()?, Datapath::Udp, "127.0.0.1:0")
    };
    let mut file = vec![0; FILE_LEN];
    fastrand::fill(&mut file);
    fs::create_dir(lab.path("www")).and_then(|()| fs::write(lab.path("www/file"), &file))?;
    let mut python = lab.server.command("python3");
    python
        .args(["-u", "-m", "http.server", "0", "--bind", "127.0.0.1", "--directory"])
        .arg(lab.path("www"));
    let web = Process::spawn(&mut python, &lab.path("web.log"))?;
    let port = || Some(web.log().split_once(" port ")?.1.split_once(' ')?.0.to_owned());
    wait_for("Python's web server", || port().is_some())?;

    let service = format!(
        "[service.web]\nto = 'tcp:127.0.0.1:{}'\nallow = ['anyone']",
        port().unwrap_or_default()
    );
    let server = Daemon::server(
        &lab,
        binary,
        &format!("{}listen = '{listen}'\n{service}", datapath.config()),
    )?;
    let client = Daemon::client(&lab, binary, &datapath.config())?;
    let address: SocketAddr = server.status()["listen"].as_str().context("no address")?.parse()?;
    let (host, local) =
        (format!("{}@{address}", server.key), format!("unix:{}", lab.path("web.sock").display()));
    println!("\nclient$ minimalt forward {local} {host} web");
    let _forward = client.background(&["forward", &local, &host, "web"], "forwarding")?;

    println!("client$ curl --unix-socket {} http://web/file", lab.path("web.sock").display());
    let mut curl = lab.client.command("curl");
    curl.args(["-sSf", "--noproxy", "*", "http://web/file", "--unix-socket"])
        .arg(lab.path("web.sock"));
    output(curl.arg("-o").arg(lab.path("fetched")))?;
    ensure!(fs::read(lab.path("fetched"))? == file, "the fetched file differs");
    println!("{} MiB arrived intact.", FILE_LEN >> 20);

    println!("\nNow {JUNK_PACKETS} packets with an unknown tunnel ID go to the server's port.");
    let stranger = lab.client.enter(|| UdpSocket::bind("0.0.0.0:0"))?;
    (0..JUNK_PACKETS).try_for_each(|_| stranger.send_to(&[7; 100], address).map(drop))?;
    wait_for("the gate to drop them", || server.count("gate/dropped_unknown") >= JUNK_PACKETS)?;
    print!("\nserver$ minimalt status\n{}", output(&mut server.cli(&["status"]))?);
    Ok(())
}
