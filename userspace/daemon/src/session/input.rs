//! From an application's socket to its connection.

use super::socket::{AppSocket, Writes};
use super::{Direction, Scratch};
use minimalt_api::Mode;
use minimalt_proto::{ConnectionKey, Endpoint};
use minimalt_rpc::frame::HEADER_LEN;
use minimalt_runtime::engine::{FrameWriter, Plaintext};
use serde::{Deserialize, Serialize};
use std::io::ErrorKind;

#[derive(Serialize, Deserialize)]
pub(super) struct Input {
    pub state: Direction,
    /// `None` for a raw stream.
    frames: Option<FrameWriter>,
    /// What came with the request's line.
    early: Plaintext,
}

impl Input {
    pub fn new(mode: Mode, early: Plaintext) -> Self {
        Self {
            state: Direction::Open,
            frames: mode.framed.then(|| FrameWriter::new(mode.datagrams)),
            early,
        }
    }

    /// True if there may be more to read. An error is the application's, and resets at once.
    /// `is_api` is false for an ordinary program, which can show a reset only by RST.
    pub fn read(
        &mut self,
        socket: &mut AppSocket,
        is_api: bool,
        endpoint: &mut Endpoint,
        key: ConnectionKey,
        scratch: &mut Scratch,
    ) -> Result<bool, String> {
        let early = std::mem::take(&mut self.early);
        socket.bytes_read += early.bytes().len() as u64;
        self.forward(endpoint, key, early.bytes())?;
        let room = match self.state {
            _ if !socket.readable => 0,
            Direction::Open => endpoint.poll_send_space(key).saturating_sub(HEADER_LEN),
            // A reset may follow the end.
            Direction::Ended if self.frames.is_some() => HEADER_LEN,
            _ => 0,
        };
        if room == 0 {
            return Ok(false);
        }
        let buffer = scratch.take(room);
        match socket.read(buffer) {
            Ok(len @ 1..) => self.forward(endpoint, key, &buffer[..len])?,
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            _ if self.state != Direction::Open => {}
            _ if self.frames.is_some() => {
                return Err("the socket closed without an end frame".into());
            }
            // A failed write may have taken the error that this read would have had.
            Ok(0) if is_api || socket.writes != Writes::Failed => {
                endpoint.finish(key);
                self.state = Direction::Ended;
            }
            read => (self.state, socket.error) = (Direction::Broken, read.err()),
        }
        Ok(socket.readable)
    }

    fn forward(
        &mut self,
        endpoint: &mut Endpoint,
        key: ConnectionKey,
        bytes: &[u8],
    ) -> Result<(), String> {
        if let Some(frames) = &mut self.frames {
            frames.write(endpoint, key, bytes)?;
            if frames.parser.has_ended() {
                self.state = Direction::Ended;
            }
        } else if !bytes.is_empty() {
            endpoint.begin_message(key, 0, bytes.len());
            endpoint.write(key, bytes);
        }
        Ok(())
    }
}
