//! Commands that work with no daemon. They start one inside their own process, which nothing else
//! can call, so aliases, users and names work as they do with a real one.

use anyhow::{Result, ensure};
use minimalt_client::Client;
use minimalt_daemon::config::file::{File, Parsed, User};
use minimalt_daemon::config::{Config, Listener, Uid};
use minimalt_directory::{DEFAULT_PORT, Place};
use minimalt_proto::Identity;
use minimalt_runtime::engine::wildcard;
use minimalt_runtime::keyfile;
use std::future::poll_fn;
use std::io::ErrorKind;
use std::net::{SocketAddr, UdpSocket};
use std::os::unix::net::UnixStream;
use std::path::{Path, absolute};
use std::task::Poll;
use tokio::signal::unix::signal;

/// The user whose key `--key` names.
pub const KEY_USER: &str = "--key";

/// A daemon that refuses this user is not absent.
pub fn is_absent(daemon: &Client) -> bool {
    let is_absence = |kind| matches!(kind, ErrorKind::NotFound | ErrorKind::ConnectionRefused);
    UnixStream::connect(daemon.socket()).is_err_and(|error| is_absence(error.kind()))
}

async fn run(
    edit: impl FnOnce(&mut File),
    command: impl AsyncFnOnce(Client, SocketAddr) -> Result<()>,
) -> Result<()> {
    let mut is_hidden = false;
    let config = Config::load_edited(None, None, |file| {
        is_hidden = file.access_router.is_some();
        file.clear_server_settings();
        edit(file);
    })?;
    ensure!(
        !is_hidden,
        "no daemon is running, and without one this would show the address that `access_router` hides\n  fix: start the daemon"
    );
    let (daemon, socket) = minimalt_daemon::start_private(config)?;
    let address = daemon.address();
    let (ending, mut caught) = (ending_signal()?, None);
    let work = async {
        tokio::select! {
            biased;
            result = command(Client::new(socket), address) => return result,
            signal = ending => caught = Some(signal),
        }
        Ok(())
    };
    let result = daemon.run_until(work).await;
    caught.into_iter().for_each(minimalt_io::raise_with_default_action);
    result
}

/// Catches the signals that would end the process before it has told its peers. ssh ends its proxy
/// command with SIGHUP.
fn ending_signal() -> Result<impl Future<Output = i32>> {
    let mut signals = Vec::new();
    for number in [libc::SIGHUP, libc::SIGINT, libc::SIGTERM] {
        if !minimalt_io::is_signal_ignored(number) {
            signals.push((number, signal(number.into())?));
        }
    }
    Ok(poll_fn(move |cx| {
        let mut arrived = signals
            .iter_mut()
            .filter_map(|(number, stream)| stream.poll_recv(cx).is_ready().then_some(*number));
        arrived.next().map_or(Poll::Pending, Poll::Ready)
    }))
}

pub async fn call(
    key: Option<&Path>,
    command: impl AsyncFnOnce(Client) -> Result<()>,
) -> Result<()> {
    // Here, so that an error names the key and not the configuration.
    key.map(keyfile::read_private).transpose()?;
    let (key, uid) = (key.map(absolute).transpose()?, Uid(nix::unistd::geteuid().as_raw()));
    let user = key.map(|key| (KEY_USER.into(), User { key, uids: vec![uid] }));
    run(|file| file.user.extend(user), async |client, _| command(client).await).await
}

/// Makes the key if there is none. `command` is given the host's identity and bound address.
pub async fn serve(
    key: &Path,
    listen: Option<SocketAddr>,
    command: impl AsyncFnOnce(Client, Identity, SocketAddr) -> Result<()>,
) -> Result<()> {
    let (is_new, identity) = (!key.exists(), Identity::of(&keyfile::read_or_create(key)?));
    if is_new {
        eprintln!(
            "made a new key in {}; keep it, and the command below stays the same",
            key.display()
        );
    }
    let listen = listen.unwrap_or_else(|| match UdpSocket::bind(wildcard(DEFAULT_PORT)) {
        Ok(_) => wildcard(DEFAULT_PORT),
        Err(error) => {
            eprintln!("warning: using a random port, not {DEFAULT_PORT}: {error}\n  fix: choose one with --listen :PORT");
            wildcard(0)
        }
    });
    let key = absolute(key)?;
    let edit = |file: &mut File| {
        (file.key, file.listen) = (Some(key), Some(Parsed(Listener(Place::Address(listen)))));
        (file.user, file.host) = Default::default();
    };
    run(edit, async |client, address| command(client, identity, address).await).await
}
