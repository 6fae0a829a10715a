//! The task that runs an endpoint's worker, and the lock through which other tasks reach it.

use crate::engine::{Core, Maintenance, Readiness, Worker, WorkerCommand};
use crate::handles::{Handles, LINGER};
use minimalt_io::now;
use minimalt_proto::{Counters, Time};
use mio::Events;
use parking_lot::Mutex;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::sync::{Notify, SetOnce};

const FLUSH_CHECK: Duration = Duration::from_millis(5);

struct State {
    core: Core<Infallible>,
    handles: Handles,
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

/// When it is dropped, as when its tokio runtime shuts down, it tells the peers and erases the keys.
struct Task {
    worker: Worker<Handles>,
    epoll: Readiness,
    /// Last, so that the port is free before anyone hears that the endpoint has stopped.
    shared: StopNotice,
}

struct StopNotice(Arc<Shared>);

impl Driver {
    pub fn spawn(
        worker: Worker<Handles>,
        core: Core<Infallible>,
        handles: Handles,
        mut maintenance: Maintenance<Infallible>,
    ) -> io::Result<Self> {
        let epoll = Readiness::new(&core.registry)?;
        let shared = Arc::new(Shared {
            state: State { core, handles, wake_at: Time::ZERO }.into(),
            wake: Notify::new(),
            closing: Notify::new(),
            stopped: SetOnce::new(),
        });
        let (mut task, for_closing) =
            (Task { worker, epoll, shared: StopNotice(shared.clone()) }, shared.clone());
        let (for_lists, mut lists) = (shared.clone(), maintenance.revocations.subscribe());
        let maintain = async move {
            loop {
                maintenance.tick().await?;
                maintenance.renew_names();
                if lists.borrow_and_update().has_changed() {
                    for_lists.apply_revocations(&maintenance);
                }
            }
        };
        tokio::spawn(async move {
            let Err(error): io::Result<Infallible> = tokio::select! {
                failed = task.run() => failed,
                failed = maintain => failed,
                () = for_closing.until_closed() => return,
            };
            tracing::error!("the endpoint has stopped: {error}");
        });
        Ok(Self(shared))
    }

    /// Acts on the worker from the calling task, and wakes the driver if that makes work for it.
    pub fn with<T>(&self, act: impl FnOnce(&mut Handles, &mut Core<Infallible>) -> T) -> T {
        let State { core, handles, wake_at } = &mut *self.0.state.lock();
        core.read_clock();
        let result = act(handles, core);
        if core.endpoint.deadline() < *wake_at {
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
    fn apply_revocations(
        &self,
        Maintenance { resolver, revocations, .. }: &Maintenance<Infallible>,
    ) {
        let names = Arc::new(revocations.applied_to(&resolver.settings()));
        resolver.configure(names.clone(), None);
        let State { core, handles, .. } = &mut *self.state.lock();
        handles.set_names(core, names);
        self.wake.notify_one();
    }

    async fn until_closed(&self) {
        self.closing.notified().await;
        self.state.lock().core.endpoint.drain();
        let is_delivered = || {
            let State { core, handles, .. } = &mut *self.state.lock();
            handles.is_all_delivered(&mut core.endpoint)
        };
        let give_up_at = now() + LINGER;
        while !is_delivered() && now() < give_up_at {
            tokio::time::sleep(FLUSH_CHECK).await;
        }
    }
}

fn keys_derived(counters: Counters) -> u64 {
    counters.handshakes + counters.user_handshakes + counters.tunnels_opened + counters.rekeys
}

impl Task {
    /// Returns how long it may sleep.
    fn turn(&mut self, events: &mut Events, changes_threads: bool) -> io::Result<Duration> {
        let State { core, handles, wake_at } = &mut *self.shared.0.state.lock();
        let derived = keys_derived(core.endpoint.counters());
        self.worker.wait(core, events, Duration::ZERO)?;
        let more = self.worker.turn(core, handles, events).more;
        // The worker wipes its stack only once a second, and by then may be on another thread.
        if changes_threads && keys_derived(core.endpoint.counters()) != derived {
            minimalt_sodium::wipe_stack();
        }
        *wake_at = if more { Time::ZERO } else { self.worker.wake_at(core) };
        Ok(*wake_at - core.now)
    }

    async fn run(&mut self) -> io::Result<Infallible> {
        let changes_threads = Handle::current().runtime_flavor() != RuntimeFlavor::CurrentThread;
        let mut events = Events::with_capacity(64);
        loop {
            match self.turn(&mut events, changes_threads)? {
                Duration::ZERO => tokio::task::yield_now().await,
                idle_for => tokio::select! {
                    biased;
                    ready = self.epoll.changed() => ready?,
                    () = self.shared.0.wake.notified() => {}
                    () = tokio::time::sleep(idle_for) => {}
                },
            }
        }
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        let (State { core, handles, .. }, events) =
            (&mut *self.shared.0.state.lock(), Events::with_capacity(0));
        // After a panic the state cannot be trusted, and a second one would abort the program.
        if !std::thread::panicking() {
            self.worker.on_command(core, handles, WorkerCommand::Stop);
            while self.worker.turn(core, handles, &events).more && core.endpoint.tunnel_count() > 0
            {
            }
        }
        core.node.erase_keys();
        minimalt_sodium::wipe_stack();
    }
}

impl Drop for StopNotice {
    fn drop(&mut self) {
        let _ = self.0.stopped.set(());
        self.0.state.lock().handles.connections.values_mut().for_each(|handle| handle.wake());
    }
}
