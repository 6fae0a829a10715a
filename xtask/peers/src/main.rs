//! The benchmark's two ends over transports that an application links. It is a program of its own so
//! that neither the daemon nor `xtask` is built with the peers.
//!
//! `minimalt-peers ROLE PROTOCOL OPTIONS ADDRESS FOLDER`, where the folder holds `cert.pem` and
//! `key.pem`. The roles are `serve` and `load`. For `xtask path`, quinn's `upload` sends until it is
//! killed, and `count` serves and prints the bytes that have come. For `xtask flood`, `retry` serves
//! only proven addresses, and `bridge` carries each caller of `FOLDER/quic.sock`.

mod grpc;
mod library;
mod message;
mod orders;
mod quic;
mod settings;
mod setup;
mod sockets;
mod tasks;
mod tls;
mod typed;

use anyhow::{Result, bail};
use minimalt_xdp::{HELPER_COMMAND, serve_helper};
use setup::Setup;

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let (role, protocol, setup) = match &arguments[..] {
        [command, _, interfaces @ ..] if command == HELPER_COMMAND => {
            return Ok(serve_helper(interfaces, |_| Ok(()))?);
        }
        [role, protocol, options, address, folder] => {
            (role, protocol, Setup::new(options, address.parse()?, folder.into())?)
        }
        _ => bail!("`cargo xtask bench` runs this program"),
    };
    match (role.as_str(), protocol.as_str()) {
        ("serve", "tcp") => sockets::serve(&setup, &minimalt_workload::Plain),
        ("load", "tcp") => sockets::load(&setup, minimalt_workload::Plain),
        ("serve", "tls") => sockets::serve(&setup, &tls::End::server(&setup)?),
        ("load", "tls") => sockets::load(&setup, tls::End::client(&setup)?),
        ("serve", "quic") => tasks::run(quic::serve(setup)),
        ("load", "quic") => tasks::run(quic::load(setup)),
        ("count", "quic") => tasks::run(quic::count(setup)),
        ("upload", "quic") => tasks::run(quic::upload(setup)),
        ("retry", "quic") => tasks::run(quic::retry(setup)),
        ("bridge", "quic") => tasks::run(quic::bridge(setup)),
        ("serve", "minimalt") => tasks::run(library::serve(setup)),
        ("load", "minimalt") => tasks::run(library::load(setup)),
        ("serve", "rpc") => tasks::run(typed::serve(setup)),
        ("load", "rpc") => tasks::run(typed::load(setup)),
        ("serve", "grpc") => tasks::run(grpc::serve(setup)),
        ("load", "grpc") => tasks::run(grpc::load(setup)),
        _ => bail!("cannot {role} {protocol}"),
    }
}
