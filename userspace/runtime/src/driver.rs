//! The task that runs an endpoint's worker, and the lock through which other tasks reach it.

use crate::alarm::Alarm;
use crate::engine::{Core, Maintenance, Readiness, Spin, Worker, WorkerCommand};
use crate::handles::{Handles, LINGER};
use futures_util::FutureExt;
use minimalt_io::now;
use minimalt_proto::{Counters, Time};
use mio::Events;
use parking_lot::Mutex;
use std::convert::Infallible;
use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::sync::{Notify, SetOnce};
use tokio::task::yield_now;

const FLUSH_CHECK: Duration = Duration::from_millis(5);
/// A turn that only a task has asked for skips the sockets if they were checked this recently. After
/// longer, timers could fire for want of packets that have arrived.
const SOCKETS_FRESH_FOR: Duration = Duration::from_micros(200);

struct State {
    core: Core<Infallible>,
    handles: Handles,
    /// When the driver will take its next turn unless it is woken.
    wake_at: Time,
    /// The driver's, while it sleeps.
    sleeper: Option<Waker>,
}

impl State {
    fn wake(&mut self) {
        self.wake_at = Time::ZERO;
        self.sleeper.take().into_iter().for_each(Waker::wake);
    }
}

pub(crate) struct Shared {
    state: Mutex<State>,
    closing: Notify,
    pub stopped: SetOnce<()>,
}

/// The endpoint closes when the last of these is dropped.
pub(crate) struct Driver(pub Arc<Shared>);

/// When it is dropped, as when its tokio runtime shuts down, it tells the peers and erases the keys.
struct Task {
    worker: Worker<Handles>,
    epoll: Readiness,
    events: Events,
    checked_at: Time,
    spin: Spin,
    changes_threads: bool,
    /// Last, so that the port is free before anyone hears that the endpoint has stopped.
    shared: StopNotice,
}

struct StopNotice(Arc<Shared>);

/// What follows a turn. The time is when the next is due at the latest.
enum Next {
    Turn,
    /// It may poll.
    Idle(Time),
    /// The tasks that it has woken run first, and will probably wake it.
    Sleep(Time),
}

impl Driver {
    pub fn spawn(
        worker: Worker<Handles>,
        core: Core<Infallible>,
        handles: Handles,
        mut maintenance: Maintenance<Infallible>,
        spin: Duration,
    ) -> io::Result<Self> {
        let epoll = Readiness::new(&core.registry)?;
        let shared = Arc::new(Shared {
            state: State { core, handles, wake_at: Time::ZERO, sleeper: None }.into(),
            closing: Notify::new(),
            stopped: SetOnce::new(),
        });
        let mut task = Task {
            worker,
            epoll,
            events: Events::with_capacity(64),
            checked_at: Time::ZERO,
            spin: Spin::new(spin),
            changes_threads: Handle::current().runtime_flavor() != RuntimeFlavor::CurrentThread,
            shared: StopNotice(shared.clone()),
        };
        let for_closing = shared.clone();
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
        // A task of its own, so that the worker's many wake-ups do not poll these.
        let chores = async move {
            let Err(error): io::Result<Infallible> = tokio::select! {
                failed = maintain => failed,
                () = for_closing.until_closed() => return,
                () = for_closing.stopped.wait() => return,
            };
            tracing::error!("the endpoint has stopped: {error}");
        };
        let chores = tokio::spawn(chores);
        tokio::spawn(async move {
            tokio::select! {
                biased;
                _ = chores => {}
                Err(error) = task.run() => tracing::error!("the endpoint has stopped: {error}"),
            }
        });
        Ok(Self(shared))
    }

    /// Acts on the worker from the calling task, and wakes the driver if that makes work for it.
    pub fn with<T>(&self, act: impl FnOnce(&mut Handles, &mut Core<Infallible>) -> T) -> T {
        let state = &mut *self.0.state.lock();
        state.core.read_clock();
        let result = act(&mut state.handles, &mut state.core);
        if state.core.endpoint.deadline() < state.wake_at {
            state.wake();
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
        let state = &mut *self.state.lock();
        state.handles.set_names(&mut state.core, names);
        state.wake();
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
    fn turn(&mut self, has_news: bool) -> io::Result<Next> {
        let State { core, handles, wake_at, .. } = &mut *self.shared.0.state.lock();
        let derived = keys_derived(core.endpoint.counters());
        if has_news || now() - self.checked_at > SOCKETS_FRESH_FOR {
            self.worker.wait(core, &mut self.events, Duration::ZERO)?;
            self.checked_at = core.now;
        } else {
            self.events.clear();
            core.read_clock();
        }
        let began = core.now;
        if self.events.is_empty() && began < *wake_at {
            return Ok(Next::Idle(*wake_at));
        }
        let turn = self.worker.turn(core, handles, &self.events);
        self.spin.on_work(began, core.now, turn.received_bytes);
        // The worker wipes its stack only once a second, and by then may be on another thread.
        if self.changes_threads && keys_derived(core.endpoint.counters()) != derived {
            minimalt_sodium::wipe_stack();
        }
        *wake_at = if turn.more { Time::ZERO } else { self.worker.wake_at(core) };
        Ok(if turn.more {
            Next::Turn
        } else if turn.woke_others {
            Next::Sleep(*wake_at)
        } else {
            core.precompute();
            Next::Idle(*wake_at)
        })
    }

    /// Ready with false if only a task has work for the worker.
    fn poll_news(&self, cx: &mut Context, alarm: &mut Alarm) -> Poll<io::Result<bool>> {
        if self.epoll.poll_changed(cx)?.is_ready() || alarm.poll(cx).is_ready() {
            return Poll::Ready(Ok(true));
        }
        let state = &mut *self.shared.0.state.lock();
        if state.wake_at == Time::ZERO {
            return Poll::Ready(Ok(false));
        }
        state.sleeper = Some(cx.waker().clone());
        Poll::Pending
    }

    async fn run(&mut self) -> io::Result<Infallible> {
        let (mut alarm, mut has_news) = (Alarm::new(), true);
        loop {
            has_news = match self.turn(has_news)? {
                Next::Turn => yield_now().map(|()| true).await,
                Next::Idle(_) if self.spin.pause(now()) => yield_now().map(|()| true).await,
                Next::Idle(due) | Next::Sleep(due) => {
                    alarm.ring_by(due);
                    let (task, alarm) = (&mut *self, &mut alarm);
                    poll_fn(move |cx| task.poll_news(cx, alarm)).await?
                }
            };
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
        self.0.state.lock().handles.connections.values_mut().for_each(|handle| _ = handle.wake());
    }
}
