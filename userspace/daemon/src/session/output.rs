//! From a connection to its application's socket.

use super::socket::{AppSocket, Writes};
use super::{Direction, Scratch};
use minimalt_api::Mode;
use minimalt_proto::{ConnectionKey, Delivery, Endpoint, Framing};
use minimalt_rpc::frame::{HEADER_LEN, Header, Kind, MAX_DATAGRAM};
use serde::{Deserialize, Serialize};
use std::io::IoSlice;

/// The most bytes of datagrams that are written at once.
const BATCH: usize = 4 * (HEADER_LEN + MAX_DATAGRAM);

#[derive(Serialize, Deserialize)]
pub(super) struct Output {
    pub state: Direction,
    pub mode: Mode,
}

impl Output {
    fn send(&mut self, socket: &mut AppSocket, data: &[IoSlice]) -> usize {
        let sent = socket.send(data);
        if socket.writes == Writes::Failed {
            self.state = Direction::Broken;
        }
        sent
    }

    /// True if there is more to write at once.
    pub fn write(
        &mut self,
        socket: &mut AppSocket,
        endpoint: &mut Endpoint,
        key: ConnectionKey,
        scratch: &mut Scratch,
    ) -> bool {
        let framing = if self.mode.framed { Framing::Framed } else { Framing::Raw };
        let at_end = self.state == Direction::Open
            && endpoint.deliver(key, framing, |data| self.send(socket, data)) == Delivery::End;
        // Datagrams that came before the end go before it.
        let datagrams_wait = self.write_datagrams(socket, endpoint, key, scratch);
        if at_end && !datagrams_wait {
            self.state = Direction::Ended;
            if self.mode.framed {
                socket.pending.push(&Header::END.encode());
            }
        }
        socket.send(&[]);
        datagrams_wait && socket.writes == Writes::Ready && endpoint.is_between_messages(key)
    }

    /// True if some are left. They wait for the end of a message, since they share its socket.
    fn write_datagrams(
        &mut self,
        socket: &mut AppSocket,
        endpoint: &mut Endpoint,
        key: ConnectionKey,
        scratch: &mut Scratch,
    ) -> bool {
        if !self.mode.datagrams || socket.writes == Writes::Failed || self.state != Direction::Open
        {
            endpoint.take_datagrams(key, |_, _| true);
            return false;
        }
        socket.send(&[]);
        let may_write = socket.writes == Writes::Ready
            && socket.pending.is_empty()
            && endpoint.is_between_messages(key);
        let (batch, mut len, mut left) =
            (scratch.take(if may_write { BATCH } else { 0 }), 0, false);
        endpoint.take_datagrams(key, |function, payload| {
            let Some(frame) = batch.get_mut(len..len + HEADER_LEN + payload.len()) else {
                left = true;
                return false;
            };
            let header = Header { kind: Kind::Datagram, function, len: payload.len() };
            frame[..HEADER_LEN].copy_from_slice(&header.encode());
            frame[HEADER_LEN..].copy_from_slice(payload);
            len += frame.len();
            true
        });
        if len > 0 {
            let sent = self.send(socket, &[IoSlice::new(&batch[..len])]);
            socket.pending.push(&batch[sent..len]);
        }
        left
    }
}
