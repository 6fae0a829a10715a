//! Starts and ends the proxies of the configuration, and leaves the unchanged ones alone.

use super::entrance::Entrance;
use super::flows::{Flow, Flows};
use super::router::Router;
use super::socks::{SavedSocks, Socks};
use crate::async_socket::AsyncSocket;
use crate::caller::Forward;
use crate::config::{CONFIGURED_UID, ProxyKind, ProxyTable, StreamAddress};
use crate::listeners::{Listener, Listeners};
use crate::server::{Command, LISTENING_WORKER, Node};
use crate::shared::Shared;
use anyhow::{Context, Result};
use minimalt_io::handover;
use minimalt_runtime::engine::WorkerCommand;
use serde::{Deserialize, Serialize};
use socket2::Socket;
use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

/// With a copy of the listener.
enum Setup {
    Stream(Socket),
    Udp(AsyncSocket, Duration),
    Socks(AsyncSocket, Router),
}

/// All that can fail has been done for these. Those that run already have no setup.
pub(crate) struct Prepared(Vec<(ProxyTable, Rc<Listener>, Option<Setup>)>);

struct Running {
    table: ProxyTable,
    forward: handover::Shared<Forward>,
    flows: Option<Rc<Flows>>,
    socks: Option<Rc<Socks>>,
    _listener: Rc<Listener>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct SavedProxy {
    table: ProxyTable,
    forward: handover::Shared<Forward>,
    flows: Vec<Rc<Flow>>,
    socks: SavedSocks,
}

impl SavedProxy {
    fn empty(table: ProxyTable) -> Self {
        let forward = Forward::new(CONFIGURED_UID, Some(table.name.clone()));
        Self { table, forward, flows: Vec::new(), socks: SavedSocks::default() }
    }
}

pub(crate) struct Proxies {
    node: Arc<Node>,
    shared: Arc<Shared>,
    listeners: Rc<Listeners>,
    running: RefCell<Vec<Running>>,
}

fn setup(table: &ProxyTable, listener: &Listener) -> Result<Setup> {
    let socket = listener.socket.try_clone()?;
    Ok(match (&table.kind, &table.listen) {
        (ProxyKind::Socks { plain_fallback }, _) => {
            Setup::Socks(AsyncSocket::new(socket)?, Router::new(plain_fallback.clone())?)
        }
        (ProxyKind::Forward { idle_timeout }, StreamAddress::Udp(_)) => {
            Setup::Udp(AsyncSocket::new(socket)?, *idle_timeout)
        }
        (ProxyKind::Forward { .. }, _) => Setup::Stream(socket),
    })
}

impl Proxies {
    pub fn new(node: Arc<Node>, shared: Arc<Shared>, listeners: Rc<Listeners>) -> Self {
        Self { node, shared, listeners, running: RefCell::default() }
    }

    /// Nothing changes for those that run, even if it fails.
    pub fn prepare(&self, tables: &[ProxyTable]) -> Result<Prepared> {
        let prepare = |table: &ProxyTable| {
            let listener = self.listeners.for_table(table)?;
            let is_new = self.running.borrow().iter().all(|running| running.table != *table);
            let setup = is_new.then(|| setup(table, &listener)).transpose();
            Ok((table.clone(), listener, setup.with_context(|| format!("[{}]", table.name))?))
        };
        tables.iter().map(prepare).collect::<Result<_>>().map(Prepared)
    }

    /// Call it before the workers are sent a new policy, so that they count these connections too.
    pub fn end_unwanted(&self, Prepared(tables): &Prepared) {
        let running = self.running.borrow();
        let is_unwanted = |one: &&Running| tables.iter().all(|(wanted, ..)| *wanted != one.table);
        running.iter().filter(is_unwanted).for_each(|one| one.forward.end());
    }

    /// The connections of a table that has changed or gone are reset. `inherited` are a predecessor's.
    pub fn apply(&self, Prepared(tables): Prepared, mut inherited: Vec<SavedProxy>) {
        let is_wanted = |table: &ProxyTable| tables.iter().any(|(wanted, ..)| wanted == table);
        let mut running = self.running.borrow_mut();
        let unwanted = running.extract_if(.., |one| !is_wanted(&one.table)).map(|one| one.forward);
        let unwanted = unwanted
            .chain(inherited.extract_if(.., |one| !is_wanted(&one.table)).map(|one| one.forward));
        if unwanted.inspect(|forward| forward.end()).count() > 0 {
            self.node.broadcast(|| WorkerCommand::Application(Command::ForwardEnded));
        }
        for (table, listener, setup) in tables {
            let saved = inherited.extract_if(.., |one| one.table == table).next();
            let start = |setup| {
                self.start(saved.unwrap_or_else(|| SavedProxy::empty(table)), listener, setup)
            };
            running.extend(setup.map(start));
        }
    }

    fn start(&self, saved: SavedProxy, _listener: Rc<Listener>, setup: Setup) -> Running {
        let SavedProxy { table, forward, flows, socks } = saved;
        let entrance =
            Entrance { node: self.node.clone(), forward: forward.clone(), to: table.to.clone() };
        let running = Running { table, forward, flows: None, socks: None, _listener };
        match setup {
            Setup::Stream(socket) => {
                self.node.send(
                    LISTENING_WORKER,
                    Command::Forward(socket, entrance.to, entrance.forward),
                );
                running
            }
            Setup::Udp(socket, idle_timeout) => Running {
                flows: Some(Flows::start(entrance, socket, idle_timeout, flows)),
                ..running
            },
            Setup::Socks(socket, router) => {
                let socks = Socks::start(entrance, self.shared.clone(), (socket, router), socks);
                Running { socks: Some(socks), ..running }
            }
        }
    }

    pub fn save(&self) -> Vec<SavedProxy> {
        let save = |Running { table, forward, flows, socks, .. }: &Running| SavedProxy {
            table: table.clone(),
            forward: forward.clone(),
            flows: flows.as_ref().map(|flows| flows.save()).unwrap_or_default(),
            socks: socks.as_ref().map(|socks| socks.save()).unwrap_or_default(),
        };
        self.running.borrow().iter().map(save).collect()
    }
}
