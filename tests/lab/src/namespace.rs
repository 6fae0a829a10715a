use crate::output;
use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns, unshare};
use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::process::Command;
use std::sync::Arc;

/// A network namespace of our own, or the one that this process runs in.
#[derive(Clone)]
pub struct Namespace {
    handle: Option<Arc<File>>,
    /// Where its commands and threads run.
    pub cpu: Option<usize>,
}

fn create() -> Result<File> {
    let created = std::thread::spawn(|| {
        unshare(CloneFlags::CLONE_NEWNET)?;
        File::open("/proc/thread-self/ns/net")
    });
    created
        .join()
        .expect("it does not panic")
        .context("the lab needs root, to make network namespaces")
}

pub fn is_privileged() -> bool {
    create().is_ok()
}

impl Namespace {
    pub fn new() -> Result<Self> {
        let namespace = Self { handle: Some(Arc::new(create()?)), cpu: None };
        namespace.run("ip link set lo up")?;
        // TIME_WAIT would make TCP run out of ports, and look slower than it is.
        for (key, value) in
            [("ipv4/tcp_max_tw_buckets", "0"), ("ipv6/conf/default/accept_dad", "0")]
        {
            namespace.sysctl(key, value)?;
        }
        Ok(namespace)
    }

    /// For traffic on loopback alone, without root.
    pub fn host() -> Self {
        Self { handle: None, cpu: None }
    }

    /// Its name for other programs. The host's has none, so that nothing can reconfigure it.
    pub fn path(&self) -> String {
        let handle = self.handle.as_ref().expect("only the lab's own namespaces are configured");
        format!("/proc/{}/fd/{}", std::process::id(), handle.as_raw_fd())
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("setpriv");
        command.args(["--pdeathsig", "KILL"]);
        if self.handle.is_some() {
            command.args(["nsenter", &format!("--net={}", self.path())]);
        }
        if let Some(cpu) = self.cpu {
            command.args(["taskset", "-c", &cpu.to_string()]);
        }
        let path = std::env::var("PATH").unwrap_or_default();
        // No test pins anything in this host's BPF file system.
        command.env("LIBXDP_BPFFS", "/nonexistent");
        command.env("PATH", format!("{path}:/usr/sbin:/sbin")).arg(program);
        command
    }

    /// Runs a shell line that configures or inspects the namespace, and returns what it prints.
    pub fn run(&self, line: &str) -> Result<String> {
        assert!(self.handle.is_some(), "only the lab's own namespaces are configured");
        output(self.command("sh").args(["-ec", line]))
    }

    pub fn sysctl(&self, key: &str, value: &str) -> Result<()> {
        self.run(&format!("echo {value} > /proc/sys/net/{key}")).map(drop)
    }

    /// Moves the calling thread in, for good.
    pub fn join(&self) {
        if let Some(handle) = &self.handle {
            setns(handle, CloneFlags::CLONE_NEWNET).expect("we made it, so we may enter it");
        }
        self.cpu.into_iter().for_each(crate::pin_thread);
    }

    /// Runs `work` on a thread inside. Sockets that it makes stay inside.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let inside = || {
            self.join();
            work()
        };
        std::thread::scope(|scope| scope.spawn(inside).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}
