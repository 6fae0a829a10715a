//! A shell on each host that the manual names. All hosts share one folder.

use crate::support::BINARY;
use minimalt_lab::{INTERFACE, Lab, Namespace, Process, output, wait_for};
use std::path::Path;
use std::process::Command;

/// Gives ssh the lab's key, and none of this machine's settings.
const PRELUDE: &str = "ssh() { command ssh -F none -i ssh_user -l root -oBatchMode=yes \
                       -oStrictHostKeyChecking=no -oUserKnownHostsFile=/dev/null \"$@\"; }\n";

const SYSTEM_SOCKET: &str = "/run/minimalt/api.sock";

pub fn blocks<'a>(page: &'a str, language: &str) -> impl Iterator<Item = &'a str> {
    let fenced = page.split("```").skip(1).step_by(2);
    fenced.filter_map(move |block| block.strip_prefix(language)?.strip_prefix('\n'))
}

/// `…` and `KEY` stand for any text, and so does the end of a line.
fn has_all_in_order(printed: &str, shown: &[&str]) -> bool {
    let squeeze = |text: &str| Vec::from_iter(text.split_whitespace()).join(" ");
    let printed = squeeze(printed);
    let mut parts = shown.iter().flat_map(|line| line.split('…')).flat_map(|it| it.split("KEY"));
    parts.try_fold(&printed[..], |rest, part| Some(rest.split_once(&squeeze(part))?.1)).is_some()
}

pub struct Terminals<'a> {
    lab: &'a Lab,
    namespace_of: Box<dyn Fn(&str) -> &'a Namespace + 'a>,
    pub has_daemons: bool,
    running: Vec<Process>,
}

impl<'a> Terminals<'a> {
    pub fn new(lab: &'a Lab, namespace_of: impl Fn(&str) -> &'a Namespace + 'a) -> Self {
        Self { lab, namespace_of: Box::new(namespace_of), has_daemons: true, running: Vec::new() }
    }

    fn shell(&self, host: &str, script: &str) -> Command {
        let path =
            format!("{}:/usr/sbin:/usr/bin:/bin", Path::new(BINARY).parent().unwrap().display());
        let socket = self.lab.path(&format!("{host}.sock"));
        let script = script.replace(SYSTEM_SOCKET, socket.to_str().unwrap());
        let mut shell = (self.namespace_of)(host).command("sh");
        shell
            .args(["-ec", &format!("{PRELUDE}{script}")])
            .current_dir(self.lab.path(""))
            .env_clear();
        shell.env("STATE_DIRECTORY", self.lab.path(&format!("{host}.state"))).env("PATH", path);
        shell.envs(self.has_daemons.then_some(("MINIMALT_SOCKET", socket)));
        shell
    }

    /// For a line that ends in `&`. Returns what it has printed.
    fn start(&mut self, host: &str, line: &str, is_ready: impl Fn(&str) -> bool) -> String {
        let log = self.lab.path(&format!("{}.log", self.running.len()));
        let mut shell = self.shell(host, &format!("exec {}", line.trim_end_matches('&')));
        let mut process = Process::spawn(&mut shell, &log).unwrap();
        let waited = wait_for(line, || process.has_exited() || is_ready(&process.log()));
        assert!(waited.is_ok() && !process.has_exited(), "{line}: {}", process.log());
        self.running.push_mut(process).log()
    }

    /// Runs the `sh` blocks, each of which starts with `# on HOST`.
    pub fn follow(&mut self, guide: &str) {
        let mut checked = 0;
        for block in blocks(&guide.replace("eth0", INTERFACE), "sh") {
            let host = block.lines().next().unwrap().strip_prefix("# on ").unwrap();
            let (background, foreground): (Vec<_>, Vec<_>) =
                block.lines().partition(|line| line.ends_with(" &"));
            let printed = output(&mut self.shell(host, &foreground.join("\n"))).unwrap();
            for (_, expected) in block.lines().filter_map(|line| line.split_once("# prints: ")) {
                assert!(printed.contains(expected), "{expected:?} is not in {printed:?}");
                checked += 1;
            }
            for line in background {
                let ready = if line.contains("daemon") && block.contains("directory = ") {
                    "answers"
                } else if line.contains("daemon") && block.contains("relay = ") {
                    "lends"
                } else if line.contains("daemon") && block.contains("access_router = ") {
                    "gives addresses"
                } else {
                    "\n"
                };
                self.start(host, line, |log| log.contains(ready));
            }
        }
        assert_eq!(checked, guide.matches("# prints").count());
    }

    /// Runs a `console` block: lines of `HOST$ COMMAND`, each followed by what it prints. In a
    /// command, `KEY` is the key that was last printed before an `@`.
    pub fn replay(&mut self, block: &str) {
        let (block, mut key) = (block.replace("eth0", INTERFACE), String::new());
        for step in Vec::from_iter(block.lines()).chunk_by(|_, next| !next.contains("$ ")) {
            let ((host, line), shown) = (step[0].split_once("$ ").unwrap(), &step[1..]);
            let line = line.replace("KEY", &key);
            let printed = match line.ends_with(" &") {
                true => self.start(host, &line, |log| has_all_in_order(log, shown)),
                false => output(&mut self.shell(host, &line)).unwrap(),
            };
            assert!(has_all_in_order(&printed, shown), "`{line}` prints:\n{printed}");
            if let Some((before, _)) = printed.split_once('@') {
                key = before.rsplit(' ').next().unwrap().into();
            }
        }
    }
}
