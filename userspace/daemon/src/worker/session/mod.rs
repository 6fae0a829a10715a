//! Joins one application's socket to one connection.

mod datagrams;
mod output;

use super::Grounds;
use super::agenda::Urgency;
use super::buffers::{Pending, Scratch};
use super::framing::{FrameParser, Piece};
use crate::request::Mode;
use crate::shared::{Caller, Forward, Plaintext, refusal_for};
use datagrams::Partial;
use minimalt_client::frame::{HEADER_LEN, Header, Kind};
use minimalt_proto::{
    ConnectionKey, Endpoint, Failure, Framing, Holder, Identity, ResetCode, SendState,
};
use mio::event::Event;
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use socket2::Socket;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Step {
    Wait,
    Again,
    /// It is bound to be reset. That waits for its last bytes, but must not wait for ever.
    Doomed,
    /// The application has closed its socket, and the peer has all that it sent.
    Orphaned,
    Done,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// The application is owed its OK or ERR line.
    Calling(Identity),
    /// The service's target has yet to take the connection.
    Dialling,
    Open,
    /// The socket is a UDP target's.
    Relaying,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Direction {
    Open,
    Ended,
    /// Bytes were lost. The reset waits until what the application sent has got through.
    Broken,
}

pub(super) struct Session {
    pub connection: ConnectionKey,
    pub urgency: Urgency,
    pub grounds: Grounds,
    pub claimant: Holder,
    pub max_delay: Duration,
    pub via: Option<Arc<Forward>>,
    wants_datagrams: bool,
    /// A datagram that the application is in the middle of writing.
    partial: Option<Box<Partial>>,
    socket: Socket,
    framing: Framing,
    owes_confirmation: bool,
    parser: FrameParser,
    phase: Phase,
    /// Its other end is an ordinary program, which learns of a reset only by RST.
    is_target: bool,
    early: Plaintext,
    /// The daemon's own bytes for the application, which go before any others.
    pending: Pending,
    from_app: Direction,
    to_app: Direction,
    readable: bool,
    writable: bool,
    /// The application has shut down, so a short read is followed by no other event.
    hung_up: bool,
    /// It can no longer read either.
    closed: bool,
    /// Known to be a Unix socket, which connects at once and does not linger.
    pub is_unix: bool,
    /// TCP has marked urgent data, where a read stops short with more to come.
    urgent: bool,
    /// It takes nothing more.
    deaf: bool,
    doomed: bool,
    orphaned: bool,
    interest: Option<Interest>,
}

impl Session {
    fn new(socket: Socket, connection: ConnectionKey, phase: Phase, grounds: Grounds) -> Self {
        Self {
            grounds,
            claimant: Holder::default(),
            max_delay: Duration::ZERO,
            via: None,
            wants_datagrams: false,
            partial: None,
            connection,
            urgency: Urgency::None,
            socket,
            framing: Framing::Raw,
            owes_confirmation: false,
            parser: FrameParser::default(),
            phase,
            is_target: phase == Phase::Dialling,
            early: Plaintext::default(),
            pending: Pending::default(),
            from_app: Direction::Open,
            to_app: Direction::Open,
            readable: false,
            writable: true,
            hung_up: false,
            closed: false,
            is_unix: false,
            urgent: false,
            deaf: false,
            doomed: false,
            orphaned: false,
            interest: None,
        }
    }

    pub fn calling(
        caller: Caller,
        connection: ConnectionKey,
        server: Identity,
        grounds: Grounds,
    ) -> Self {
        // What fills the first packet may not all have come with the line.
        Self {
            phase: Phase::Calling(server),
            readable: caller.early.0.is_empty()
                || caller.early.0.len() >= minimalt_client::MAX_LINE,
            ..Self::answering(caller, connection, grounds)
        }
    }

    pub fn answering(caller: Caller, connection: ConnectionKey, grounds: Grounds) -> Self {
        let Caller {
            socket,
            mode: Mode { framing, confirm, datagrams, max_delay },
            early,
            via,
            ..
        } = caller;
        Self {
            framing,
            owes_confirmation: confirm,
            is_target: via.is_some(),
            via,
            wants_datagrams: datagrams,
            max_delay,
            early,
            ..Self::new(socket, connection, Phase::Open, grounds)
        }
    }

    pub fn dialling(
        socket: Socket,
        connection: ConnectionKey,
        grounds: Grounds,
        header: Vec<u8>,
    ) -> Self {
        Self { pending: header.into(), ..Self::new(socket, connection, Phase::Dialling, grounds) }
    }

    pub fn relaying(socket: Socket, connection: ConnectionKey, grounds: Grounds) -> Self {
        Self::new(socket, connection, Phase::Relaying, grounds)
    }

    pub fn of(self, claimant: Holder) -> Self {
        Self { claimant, ..self }
    }

    pub fn on_ready(&mut self, event: &Event) -> Urgency {
        self.hung_up |= event.is_read_closed() || event.is_error();
        self.closed |= event.is_write_closed();
        self.urgent |= event.is_priority();
        self.readable |= event.is_readable() || self.hung_up;
        self.writable |= event.is_writable() || event.is_write_closed() || event.is_error();
        if event.is_read_closed() { Urgency::Ending } else { Urgency::Now }
    }

    pub fn urgency_of_change(&self, endpoint: &Endpoint) -> Urgency {
        let ends = self.phase == Phase::Open
            && self.to_app == Direction::Open
            && endpoint.is_drained(self.connection);
        if ends { Urgency::Ending } else { Urgency::Now }
    }

    pub fn into_socket(self) -> Socket {
        self.socket
    }

    /// Asks to hear of room to write only while that is needed, since every read by the application
    /// would otherwise wake the worker.
    fn wanted(&self) -> Interest {
        let reading = Interest::READABLE | Interest::PRIORITY;
        if self.writable { reading } else { reading | Interest::WRITABLE }
    }

    pub fn is_watched(&self) -> bool {
        self.interest == Some(self.wanted())
    }

    pub fn watch(&mut self, registry: &Registry, token: Token) -> io::Result<()> {
        let wanted = self.wanted();
        let socket = &mut SourceFd(&self.socket.as_raw_fd());
        match self.interest.replace(wanted) {
            None => registry.register(socket, token, wanted),
            Some(held) if held != wanted => registry.reregister(socket, token, wanted),
            Some(_) => Ok(()),
        }
    }

    /// Undoes what ties it to one worker.
    pub fn leave(&mut self, registry: &Registry) {
        if self.interest.take().is_some() {
            // It cannot fail for a socket that is registered.
            let _ = registry.deregister(&mut SourceFd(&self.socket.as_raw_fd()));
        }
        (self.urgency, self.doomed, self.orphaned) = (Urgency::None, false, false);
    }

    pub fn pump(&mut self, endpoint: &mut Endpoint, scratch: &mut Scratch) -> Step {
        let key = self.connection;
        if self.phase == Phase::Relaying {
            return self.relay(endpoint, scratch);
        }
        self.advance_phase(endpoint);
        let mut more = false;
        if self.phase != Phase::Dialling {
            match self.read(endpoint, scratch) {
                Ok(again) => more = again,
                Err(reason) => return self.fail(endpoint, Some(reason)),
            }
        }
        if self.phase == Phase::Open {
            more |= self.write(endpoint, scratch);
        }
        if endpoint.status(key).failure.is_some() {
            return self.fail(endpoint, None);
        }
        let mut flushed = || endpoint.poll_flush(key) == SendState::Flushed;
        let both_ended = [self.from_app, self.to_app] == [Direction::Ended; 2];
        if both_ended && self.owes_confirmation && flushed() {
            self.owes_confirmation = false;
            self.pending.push(&Header::END.encode());
            self.send(&[]);
        }
        match (self.from_app, self.to_app) {
            (Direction::Broken, _) | (Direction::Ended, Direction::Broken) if flushed() => {
                Step::Done
            }
            // A framed application may wait to hear that all it sent has arrived.
            (Direction::Ended, Direction::Ended)
                if self.pending.is_empty() && (self.framing == Framing::Raw || flushed()) =>
            {
                if self.is_target && !self.is_unix {
                    let _ = self.socket.set_linger(None);
                }
                Step::Done
            }
            _ if more => Step::Again,
            (Direction::Ended, Direction::Open) if self.closed && !self.orphaned && flushed() => {
                self.orphaned = true;
                Step::Orphaned
            }
            (Direction::Broken, _) | (_, Direction::Broken)
                if !std::mem::replace(&mut self.doomed, true) =>
            {
                Step::Doomed
            }
            _ => Step::Wait,
        }
    }

    fn advance_phase(&mut self, endpoint: &mut Endpoint) {
        match self.phase {
            Phase::Calling(server) => {
                if let Some(session) = endpoint.status(self.connection).session {
                    if self.via.is_none() {
                        self.pending =
                            format!("OK server={server} session={session}\n").into_bytes().into();
                    }
                    self.phase = Phase::Open;
                }
            }
            Phase::Dialling if self.is_unix || self.socket.peer_addr().is_ok() => {
                endpoint.accept(self.connection);
                (self.phase, self.writable) = (Phase::Open, true);
            }
            Phase::Dialling if self.hung_up => {
                endpoint.reset(self.connection, ResetCode::ServiceDown)
            }
            Phase::Dialling => self.writable = false,
            Phase::Open | Phase::Relaying => {}
        }
    }

    /// True if there may be more to read. An error is the application's, and resets at once.
    fn read(&mut self, endpoint: &mut Endpoint, scratch: &mut Scratch) -> Result<bool, String> {
        let early = std::mem::take(&mut self.early);
        self.forward(endpoint, &early.0)?;
        let room = match (self.from_app, self.framing) {
            _ if !self.readable => 0,
            (Direction::Open, _) => {
                endpoint.poll_send_space(self.connection).saturating_sub(HEADER_LEN)
            }
            // A reset may follow the end.
            (Direction::Ended, Framing::Framed) => HEADER_LEN,
            _ => 0,
        };
        if room == 0 {
            return Ok(false);
        }
        let buffer = scratch.take(room);
        match (&self.socket).read(buffer) {
            Ok(len @ 1..) => {
                self.readable = len == buffer.len() || self.hung_up || self.urgent;
                self.forward(endpoint, &buffer[..len])?;
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.readable = false,
            closed => {
                self.readable = false;
                match (self.from_app, self.framing, closed) {
                    (Direction::Open, Framing::Framed, _) => {
                        return Err("the socket closed without an end frame".into());
                    }
                    // A failed write may have taken the error that this read would have had.
                    (Direction::Open, Framing::Raw, Ok(_)) if !(self.deaf && self.is_target) => {
                        self.end(endpoint)
                    }
                    (Direction::Open, Framing::Raw, _) => self.from_app = Direction::Broken,
                    _ => {}
                }
            }
        }
        Ok(self.readable)
    }

    fn end(&mut self, endpoint: &mut Endpoint) {
        endpoint.finish(self.connection);
        self.from_app = Direction::Ended;
    }

    fn forward(&mut self, endpoint: &mut Endpoint, mut bytes: &[u8]) -> Result<(), String> {
        let key = self.connection;
        if self.framing == Framing::Raw {
            if !bytes.is_empty() {
                endpoint.begin_message(key, 0, bytes.len());
                endpoint.write(key, bytes);
            }
            return Ok(());
        }
        while let Some(piece) =
            self.parser.next(&mut bytes).map_err(|error| format!("bad frame: {error}"))?
        {
            match piece {
                Piece::Header(Header { kind: Kind::Message, function, len }) => {
                    endpoint.begin_message(key, function, len)
                }
                Piece::Header(Header { kind: Kind::End, .. }) => self.end(endpoint),
                Piece::Header(Header { kind: Kind::Reset, .. }) => {
                    return Err("this end reset it".into());
                }
                Piece::Header(Header { kind: Kind::Datagram, function, len }) => {
                    self.begin_datagram(endpoint, function, len)?
                }
                Piece::Payload(payload) if self.partial.is_some() => {
                    self.continue_datagram(endpoint, payload)
                }
                Piece::Payload(payload) => endpoint.write(key, payload),
            }
        }
        Ok(())
    }

    /// Tells the application what it can be told. A framed socket that closes without its end frame,
    /// or without the confirmation, means a reset too, so nothing is lost if this does not fit.
    fn fail(&mut self, endpoint: &mut Endpoint, own_fault: Option<String>) -> Step {
        endpoint.reset(self.connection, ResetCode::Aborted);
        let failure = endpoint.status(self.connection).failure.unwrap_or(Failure::Timeout);
        if let Some(forward) = &self.via {
            match self.phase {
                Phase::Calling(_) => forward.report(refusal_for(failure)),
                _ => forward.report(failure),
            }
            return Step::Done;
        }
        match (self.phase, own_fault) {
            (Phase::Calling(_), None) => {
                self.pending = refusal_for(failure).to_line().into_bytes().into()
            }
            (Phase::Calling(_), Some(reason)) => {
                use minimalt_client::Code::{BadRequest, UnknownOutcome};
                let code = if failure.may_have_delivered() { UnknownOutcome } else { BadRequest };
                self.pending = code.because(reason).to_line().into_bytes().into();
            }
            (Phase::Open, reason)
                if self.framing == Framing::Framed
                    && endpoint.is_between_messages(self.connection) =>
            {
                let reason = reason.unwrap_or_else(|| failure.to_string());
                self.pending.push(&Header { len: reason.len(), ..Header::RESET }.encode());
                self.pending.push(reason.as_bytes());
            }
            _ => {}
        }
        self.send(&[]);
        Step::Done
    }
}
