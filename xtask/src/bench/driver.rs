//! How the benchmark runs a workload over a transport that is up.

use anyhow::Result;
use minimalt_lab::{Lab, Namespace, wait_for};
use minimalt_workload::Workload::{self, Parallel, Peers, Tunnels};
use minimalt_workload::{AT_ONCE, Plain, Sample, Way, load};
use std::any::Any;
use std::time::Duration;

pub(super) trait Driver {
    fn measure(&mut self, workload: Workload, span: Duration) -> Result<Sample>;

    fn warm_up(&mut self, workload: Workload, span: Duration) -> Result<()> {
        self.measure(workload, span).map(drop)
    }

    /// For a profiler: the client's first, then the server's.
    fn processes(&self) -> Vec<u32>;
}

/// Any transport that an application reaches by a plain socket.
pub(super) struct Sockets {
    client: Namespace,
    way: Way,
    pub new_tunnel: Way,
    pub at_once: usize,
    pub processes: Vec<u32>,
    _running: Box<dyn Any>,
}

impl Sockets {
    /// Returns once an exchange gets through.
    pub fn new(lab: &Lab, way: Way, running: impl Any) -> Result<Self> {
        wait_for("a first exchange", || lab.client.enter(|| way.open(None).is_ok()))?;
        Ok(Self {
            client: lab.client.clone(),
            new_tunnel: way.clone(),
            way,
            at_once: AT_ONCE,
            processes: Vec::new(),
            _running: Box::new(running),
        })
    }

    pub fn keeping(self, running: impl Any) -> Self {
        Self { _running: Box::new(running), ..self }
    }
}

impl Driver for Sockets {
    fn measure(&mut self, workload: Workload, span: Duration) -> Result<Sample> {
        let way = if matches!(workload, Tunnels | Peers) { &self.new_tunnel } else { &self.way };
        self.client.enter(|| match workload {
            Parallel => load::parallel(way, &Plain, self.at_once, span),
            _ => way.run(&Plain, workload, span),
        })
    }

    fn processes(&self) -> Vec<u32> {
        self.processes.clone()
    }
}
