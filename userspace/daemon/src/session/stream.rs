//! The life of a connection on a stream socket: its verdict, its two directions, and its end.

use super::input::Input;
use super::output::Output;
use super::socket::{AppSocket, Hangup, Writes};
use super::{Direction, Scratch, Step};
use crate::caller::Forward;
use minimalt_api::Mode;
use minimalt_io::handover::Shared;
use minimalt_proto::{ConnectionKey, Endpoint, Failure, Identity, ResetCode, SendState};
use minimalt_rpc::frame::Header;
use minimalt_rpc::{Code, Fields};
use minimalt_runtime::engine::{Plaintext, explained_refusal};
use serde::{Deserialize, Serialize};
use std::net::Shutdown;
use std::time::Duration;

/// How long a reset waits for the application's last bytes to get through.
const LAST_BYTES_TIMEOUT: Duration = Duration::from_secs(3);
/// As Linux waits for the other end of a TCP socket that has been closed.
const ORPHAN_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Phase {
    /// The application is owed its OK or ERR line.
    Calling(Identity),
    /// The service's target has yet to take the connection.
    Dialling,
    Open,
}

/// What is at the socket's other end.
#[derive(Serialize, Deserialize)]
pub(super) enum Peer {
    Api,
    Forwarded(Shared<Forward>),
    TcpTarget,
    /// It connects at once, and does not linger.
    UnixTarget,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Stream {
    pub peer: Peer,
    phase: Phase,
    input: Input,
    output: Output,
}

impl Stream {
    pub fn new(peer: Peer, phase: Phase, mode: Mode, early: Plaintext) -> Self {
        Self {
            peer,
            phase,
            input: Input::new(mode, early),
            output: Output { state: Direction::Open, mode },
        }
    }

    pub fn is_delivering(&self) -> bool {
        self.phase == Phase::Open && self.output.state == Direction::Open
    }

    pub fn is_dialling(&self) -> bool {
        self.phase == Phase::Dialling
    }

    pub fn pump(
        &mut self,
        socket: &mut AppSocket,
        endpoint: &mut Endpoint,
        key: ConnectionKey,
        scratch: &mut Scratch,
    ) -> Step {
        self.advance_phase(socket, endpoint, key);
        let mut more = false;
        if self.phase != Phase::Dialling {
            match self.input.read(socket, matches!(self.peer, Peer::Api), endpoint, key, scratch) {
                Ok(again) => more = again,
                Err(input_error) => return self.fail(socket, endpoint, key, Some(input_error)),
            }
        }
        if self.phase == Phase::Open {
            let was_open = self.output.state == Direction::Open;
            more |= self.output.write(socket, endpoint, key, scratch);
            let has_just_ended = was_open && self.output.state == Direction::Ended;
            // If the application has ended too, the close that follows says the same.
            if has_just_ended && !self.output.mode.framed && self.input.state != Direction::Ended {
                // Only a first line can be pending here, and that always fits.
                let _ = socket.socket.shutdown(Shutdown::Write);
            }
        }
        if endpoint.status(key).failure.is_some() {
            return self.fail(socket, endpoint, key, None);
        }
        self.next_step(socket, more, || endpoint.poll_flush(key) == SendState::Flushed)
    }

    fn next_step(
        &mut self,
        socket: &mut AppSocket,
        more: bool,
        mut is_flushed: impl FnMut() -> bool,
    ) -> Step {
        use Direction::{Broken, Ended, Open};
        let (states, mode) = ((self.input.state, self.output.state), &mut self.output.mode);
        if states == (Ended, Ended) && mode.confirm && is_flushed() {
            mode.confirm = false;
            socket.pending.push(&Header::END.encode());
            socket.send(&[]);
        }
        match states {
            (Broken, _) | (Ended, Broken) if is_flushed() => Step::Done,
            // A framed application may wait to hear that all it sent has arrived.
            (Ended, Ended) if socket.pending.is_empty() && (!mode.framed || is_flushed()) => {
                if matches!(self.peer, Peer::Forwarded(_) | Peer::TcpTarget) {
                    let _ = socket.socket.set_linger(None);
                }
                Step::Done
            }
            _ if more => Step::Again,
            (Ended, Open) if socket.hangup == Hangup::Full && is_flushed() => {
                Step::WaitAtMost(ORPHAN_TIMEOUT)
            }
            (Broken, _) | (_, Broken) => Step::WaitAtMost(LAST_BYTES_TIMEOUT),
            _ => Step::Wait,
        }
    }

    fn advance_phase(
        &mut self,
        socket: &mut AppSocket,
        endpoint: &mut Endpoint,
        key: ConnectionKey,
    ) {
        match self.phase {
            Phase::Calling(server) => {
                let Some(session) = endpoint.status(key).session else { return };
                if matches!(self.peer, Peer::Api) {
                    socket.pending =
                        Fields::connected(server, session).to_line().into_bytes().into();
                }
                self.phase = Phase::Open;
            }
            Phase::Dialling
                if matches!(self.peer, Peer::UnixTarget) || socket.socket.peer_addr().is_ok() =>
            {
                endpoint.accept(key);
                (self.phase, socket.writes) = (Phase::Open, Writes::Ready);
            }
            Phase::Dialling if socket.hangup > Hangup::None => {
                socket.error = socket.socket.take_error().ok().flatten();
                endpoint.reset(key, ResetCode::ServiceDown)
            }
            Phase::Dialling => socket.writes = Writes::Blocked,
            Phase::Open => {}
        }
    }

    /// Tells the application what it can be told. A framed socket that closes without its end frame,
    /// or without the confirmation, means a reset too, so nothing is lost if this does not fit.
    fn fail(
        &self,
        socket: &mut AppSocket,
        endpoint: &mut Endpoint,
        key: ConnectionKey,
        input_error: Option<String>,
    ) -> Step {
        endpoint.reset(key, ResetCode::Aborted);
        let failure = endpoint.status(key).failure.unwrap_or(Failure::Timeout);
        match (&self.peer, self.phase) {
            (Peer::Forwarded(forward), Phase::Calling(server)) => {
                forward.report(explained_refusal(endpoint, failure, Some(server)))
            }
            (Peer::Forwarded(forward), _) => forward.report(failure),
            (_, Phase::Calling(server)) => {
                let code = if failure.may_have_delivered() {
                    Code::UnknownOutcome
                } else {
                    Code::BadRequest
                };
                let refusal = input_error.map_or_else(
                    || explained_refusal(endpoint, failure, Some(server)),
                    |why| code.because(why),
                );
                socket.pending = refusal.to_line().into_bytes().into();
            }
            (_, Phase::Open) if self.output.mode.framed && endpoint.is_between_messages(key) => {
                let reason = input_error.unwrap_or_else(|| failure.to_string());
                socket.pending.push(&Header { len: reason.len(), ..Header::RESET }.encode());
                socket.pending.push(reason.as_bytes());
            }
            _ => {}
        }
        socket.send(&[]);
        Step::Done
    }
}
