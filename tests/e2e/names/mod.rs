//! Certified names, with real directories.

mod certificates;
mod dns;
mod library;
mod refusals;
mod revocations;
mod serving;

use crate::support::*;
use minimalt_lab::{Daemon, Echo, Lab, Namespace, SERVER, output, wait_for};
use std::fs;
use std::process::Command;

const WEB: &str = "web.example.org";
const DIRECTORY_PORT: u16 = 7500;
const TRUST: &str = "trust = ['ca/ca.pem']\n";
const NO_DNS: &str = "dns.resolvers = []\n";

/// A lab with a CA and an echo service.
struct World {
    echo: Echo,
    lab: Lab,
}

impl World {
    fn new(lab: Lab) -> Self {
        let world = Self { echo: Echo::start(lab.path("echo.sock")).unwrap(), lab };
        world.run(&["ca", "init", "ca"]);
        world
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(BINARY);
        command.current_dir(self.lab.path("")).args(arguments);
        command
    }

    fn run(&self, arguments: &[&str]) -> String {
        output(&mut self.command(arguments)).unwrap()
    }

    fn write(&self, file: &str, text: impl AsRef<[u8]>) {
        fs::write(self.lab.path(file), text).unwrap();
    }

    fn read(&self, file: &str) -> String {
        fs::read_to_string(self.lab.path(file)).unwrap()
    }

    fn key(&self, label: &str) -> String {
        let file = format!("{label}.key");
        let verb = if self.lab.path(&file).exists() { "pubkey" } else { "keygen" };
        self.run(&[verb, &file]).trim().into()
    }

    fn keyed(&self, namespace: &Namespace, label: &str, port: u16, config: &str) -> Daemon {
        let key = self.key(label);
        let config = format!("key = '{label}.key'\nlisten = '0.0.0.0:{port}'\n{TRUST}{config}");
        let mut daemon = Daemon::start(&self.lab, namespace, BINARY, label, &config).unwrap();
        daemon.key = key;
        daemon
    }

    /// The line that names these directories, which need not be running, in the server's namespace.
    fn using(&self, directories: &[u16]) -> String {
        let host = |index: &u16| {
            format!(
                "{}@{SERVER}:{}",
                self.key(&format!("directory{index}")),
                DIRECTORY_PORT + index
            )
        };
        format!("directory = {:?}\n", directories.iter().map(host).collect::<Vec<_>>())
    }

    fn directory(&self, index: u16, config: &str) -> Daemon {
        let config = format!("roles = ['directory', 'names']\nregister_interval = '1s'\n{config}");
        self.keyed(&self.lab.server, &format!("directory{index}"), DIRECTORY_PORT + index, &config)
    }

    /// It takes `LABEL.cert` if there is one, and otherwise gets one for `LABEL.example.org`.
    fn host(&self, label: &str, port: u16, config: &str) -> Daemon {
        let file = format!("{label}.cert");
        if !self.lab.path(&file).exists() {
            self.write(
                &file,
                self.run(&["ca", "sign", "ca", &format!("{label}.example.org"), &self.key(label)]),
            );
        }
        let config = format!(
            "certificate = '{file}'\nregister_interval = '1s'\n{config}\n{}",
            self.echo.config()
        );
        self.keyed(&self.lab.server, label, port, &config)
    }

    fn client(&self, config: &str) -> Daemon {
        Daemon::client(&self.lab, BINARY, &format!("{TRUST}{config}")).unwrap()
    }
}

fn wait_until_registered(directory: &Daemon, names: u64) {
    wait_for("registration", || directory.count("names/directory/registered") == names).unwrap();
}

fn answer_to(daemon: &Daemon, line: &str) -> String {
    read_line(&mut daemon.api(format!("{line}\n")).unwrap())
}
