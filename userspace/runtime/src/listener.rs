use crate::driver::Driver;
use crate::handles::{Allow, Service};
use crate::pipe::{self, Opening};
use minimalt_proto::{Incoming, ResetCode, ServiceName};
use minimalt_rpc::typed::Acceptor;
use minimalt_rpc::{Code, Connection, Error, Fields, MAX_DELAY};
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::Notify;

/// Offers a service until it is dropped. Up to 4,096 callers wait to be accepted.
pub struct Listener {
    driver: Arc<Driver>,
    service: ServiceName,
    arrived: Arc<Notify>,
    max_delay: Duration,
    datagrams: bool,
}

impl Listener {
    pub(crate) fn new(
        driver: &Arc<Driver>,
        service: ServiceName,
        allow: Allow,
    ) -> Result<Self, Error> {
        let arrived = Arc::<Notify>::default();
        driver.with(|handles, _| {
            if handles.services.contains_key(&service)
                || service.as_str() == minimalt_directory::WARM
            {
                return Err(Code::Busy.because(format!("the service name {service} is taken")));
            }
            let offer = Service { allow, backlog: VecDeque::new(), arrived: arrived.clone() };
            handles.services.insert(service, offer);
            Ok(())
        })?;
        Ok(Self {
            driver: driver.clone(),
            service,
            arrived,
            max_delay: Duration::ZERO,
            datagrams: false,
        })
    }

    /// As [`crate::Dial::max_delay`], for what this side sends. It is cut to one second.
    pub fn max_delay(mut self, max_delay: Duration) -> Self {
        self.max_delay = max_delay.min(MAX_DELAY);
        self
    }

    /// As [`crate::Dial::datagrams`].
    pub fn datagrams(mut self, datagrams: bool) -> Self {
        self.datagrams = datagrams;
        self
    }

    /// Waits for a caller, and fails only once the endpoint is closed. The fields are `user` (its
    /// key, or `-`), `session` and `peer`. Several calls may wait at once, and may be cancelled.
    pub async fn accept(&self) -> Result<(Connection, Fields), Error> {
        loop {
            let arrived = self.arrived.notified();
            if let Some(incoming) = self.take_next() {
                let (key, opening) = (incoming.connection, Opening::Accepted(incoming));
                let caller = opening.fields();
                return Ok((pipe::connection(&self.driver, key, opening, self.datagrams), caller));
            }
            tokio::select! {
                () = arrived => {}
                () = self.driver.0.stopped.wait() => return Err(pipe::stopped()),
            }
        }
    }

    fn take_next(&self) -> Option<Incoming> {
        self.driver.with(|handles, core| {
            loop {
                let incoming = handles.services.get_mut(&self.service)?.backlog.pop_front()?;
                if core.endpoint.status(incoming.connection).failure.is_none() {
                    core.endpoint.accept(incoming.connection);
                    handles.insert(core, incoming.connection, self.datagrams, self.max_delay);
                    handles.get(incoming.connection).user = incoming.user;
                    return Some(incoming);
                }
                core.endpoint.release(incoming.connection);
            }
        })
    }
}

impl Acceptor for Listener {
    async fn next_caller(&self) -> Result<(Connection, Fields), Error> {
        self.accept().await
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.driver.with(|handles, core| {
            for waiting in
                handles.services.remove(&self.service).into_iter().flat_map(|offer| offer.backlog)
            {
                core.endpoint.refuse(waiting.connection, ResetCode::NoSuchService);
            }
        });
    }
}
