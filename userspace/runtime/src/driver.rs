//! The task that runs an endpoint's worker, and the lock through which other tasks reach it.

use crate::engine::{Core, Maintenance, Readiness, Worker, WorkerCommand};
use crate::handles::{Handles, LINGER};
use minimalt_io::now;
use minimalt_proto::Time;
use mio::Events;
use parking_lot::Mutex;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{Notify, SetOnce};

const FLUSH_CHECK: Duration = Duration::from_millis(5);

struct State {
    worker: Worker<Handles>,
    /// When the driver will take its next turn unless it is woken.
    wake_at: Time,
}

pub(crate) struct Shared {
    state: Mutex<State>,
    wake: Notify,
    closing: Notify,
    pub stopped: SetOnce<()>,
}

/// The endpoint closes when the last of these is dropped.
pub(crate) struct Driver(pub Arc<Shared>);

/// Tells peers and tasks that the endpoint has stopped, even if its tokio runtime is shut down.
struct Task(Readiness, Arc<Shared>);

impl Driver {
    pub fn spawn(
        worker: Worker<Handles>,
        mut maintenance: Maintenance<Infallible>,
    ) -> io::Result<Self> {
        let epoll = Readiness::new(&worker.core.registry)?;
        let shared = Arc::new(Shared {
            state: State { worker, wake_at: Time::ZERO }.into(),
            wake: Notify::new(),
            closing: Notify::new(),
            stopped: SetOnce::new(),
        });
        let task = Task(epoll, shared.clone());
        let maintain = async move {
            loop {
                maintenance.tick().await?;
                maintenance.renew_names();
            }
        };
        tokio::spawn(async move {
            let failed: io::Result<Infallible> = tokio::select! {
                failed = task.run() => failed,
                failed = maintain => failed,
                () = task.1.until_closed() => return,
            };
            let Err(error) = failed;
            tracing::error!("the endpoint has stopped: {error}");
        });
        Ok(Self(shared))
    }

    /// Acts on the worker from the calling task, and wakes the driver if that makes work for it.
    pub fn with<T>(&self, act: impl FnOnce(&mut Handles, &mut Core<Infallible>) -> T) -> T {
        let State { worker, wake_at } = &mut *self.0.state.lock();
        worker.core.read_clock();
        let result = act(&mut worker.application, &mut worker.core);
        if worker.core.endpoint.deadline() < *wake_at {
            *wake_at = Time::ZERO;
            self.0.wake.notify_one();
        }
        result
    }

    pub fn close(&self) {
        self.0.closing.notify_one();
    }

    pub fn has_stopped(&self) -> bool {
        self.0.stopped.initialized()
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.close();
    }
}

impl Shared {
    async fn until_closed(&self) {
        self.closing.notified().await;
        self.state.lock().worker.on_command(WorkerCommand::Drain);
        let is_flushed = || {
            let Worker { application, core, .. } = &mut self.state.lock().worker;
            application.is_flushed(&mut core.endpoint)
        };
        let give_up_at = now() + LINGER;
        while !is_flushed() && now() < give_up_at {
            tokio::time::sleep(FLUSH_CHECK).await;
        }
    }
}

impl Task {
    async fn run(&self) -> io::Result<Infallible> {
        let (Self(epoll, shared), mut events) = (self, Events::with_capacity(64));
        loop {
            let idle_for = {
                let State { worker, wake_at } = &mut *shared.state.lock();
                worker.wait(&mut events, Duration::ZERO)?;
                *wake_at = if worker.turn(&events).more { Time::ZERO } else { worker.wake_at() };
                *wake_at - worker.core.now
            };
            if idle_for.is_zero() {
                tokio::task::yield_now().await;
                continue;
            }
            tokio::select! {
                biased;
                ready = epoll.changed() => ready?,
                () = shared.wake.notified() => {}
                () = tokio::time::sleep(idle_for) => {}
            }
        }
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        let (worker, events) = (&mut self.1.state.lock().worker, Events::with_capacity(0));
        if !std::thread::panicking() {
            worker.on_command(WorkerCommand::Stop);
            while worker.turn(&events).more && worker.core.endpoint.tunnel_count() > 0 {}
        }
        let _ = self.1.stopped.set(());
        worker.application.connections.values_mut().for_each(|handle| handle.wake());
    }
}
