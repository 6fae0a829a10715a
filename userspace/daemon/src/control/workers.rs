//! The workers' threads. While they are paused, the control plane has the workers themselves.

use crate::server::{ApiServer, Core, Node};
use anyhow::{Context, Result};
use minimalt_runtime::engine::{Worker, WorkerCommand};
use std::thread::JoinHandle;
use std::time::Duration;

pub(super) struct Paused {
    pub worker: Worker<ApiServer>,
    pub core: Core,
    pub server: ApiServer,
}

pub(super) struct Workers {
    /// Empty while they run.
    pub paused: Vec<Paused>,
    threads: Vec<JoinHandle<Paused>>,
    spin: Duration,
}

impl Workers {
    pub fn new(paused: Vec<Paused>, spin: Duration) -> Self {
        Self { paused, threads: Vec::new(), spin }
    }

    pub fn run(&mut self) -> Result<()> {
        let spin = self.spin;
        for (index, mut one) in self.paused.drain(..).enumerate() {
            let run = move || match one.worker.run(&mut one.core, &mut one.server, spin) {
                Ok(()) => one,
                Err(error) => panic!("worker {index} failed: {error}"),
            };
            self.threads
                .push(std::thread::Builder::new().name(format!("worker-{index}")).spawn(run)?);
        }
        Ok(())
    }

    fn join(&mut self) -> Result<()> {
        let ended =
            self.threads.drain(..).map(|thread| thread.join().ok().context("a worker panicked"));
        self.paused = ended.collect::<Result<_>>()?;
        Ok(())
    }

    /// Afterwards no command waits for a worker, and so no tunnel or caller is between two.
    pub fn pause(&mut self, node: &Node) -> Result<()> {
        node.broadcast(|| WorkerCommand::Pause);
        self.join()?;
        let run_commands =
            |Paused { worker, core, server }: &mut Paused| worker.run_commands(core, server);
        while self.paused.iter_mut().any(run_commands) {}
        Ok(())
    }

    /// Ends every tunnel.
    pub fn stop(mut self, node: &Node) -> Result<()> {
        node.broadcast(|| WorkerCommand::Stop);
        self.join()
    }
}
