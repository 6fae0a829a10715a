//! From a connection to its application's socket.

use super::{Direction, Pending, Scratch, Session};
use minimalt_client::frame::Header;
use minimalt_proto::{Delivery, Endpoint, Framing};
use std::io::{self, IoSlice};
use std::net::Shutdown;

/// One more than the endpoint offers at once.
const MAX_SLICES: usize = 65;

impl Session {
    /// Writes what is pending and then `data`. Returns how much of the data went.
    pub(super) fn send(&mut self, data: &[IoSlice]) -> usize {
        if self.deaf && !data.is_empty() {
            self.to_app = Direction::Broken;
        }
        if self.deaf {
            self.pending = Pending::default();
        }
        if self.deaf || !self.writable || (data.is_empty() && self.pending.is_empty()) {
            return 0;
        }
        let mut slices = [IoSlice::new(self.pending.bytes()); MAX_SLICES];
        slices[1..=data.len()].copy_from_slice(data);
        let slices = &slices[..=data.len()];
        let offered: usize = slices.iter().map(|slice| slice.len()).sum();
        let sent = match self.socket.send_vectored_with_flags(slices, libc::MSG_NOSIGNAL) {
            Ok(sent) => sent,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => 0,
            Err(_) => {
                (self.deaf, self.readable, self.hung_up) = (true, true, true);
                return self.send(data);
            }
        };
        self.writable = sent == offered;
        let own = sent.min(self.pending.bytes().len());
        self.pending.consume(own);
        sent - own
    }

    /// True if there is more to write at once.
    pub(super) fn write(&mut self, endpoint: &mut Endpoint, scratch: &mut Scratch) -> bool {
        let (key, framing) = (self.connection, self.framing);
        let at_end = self.to_app == Direction::Open
            && endpoint.deliver(key, framing, |data| self.send(data)) == Delivery::End;
        // Datagrams that came before the end go before it.
        let datagrams_wait = self.write_datagrams(endpoint, scratch);
        let ends = at_end && !datagrams_wait;
        if ends {
            self.to_app = Direction::Ended;
        }
        if ends && framing == Framing::Framed {
            self.pending.push(&Header::END.encode());
        }
        self.send(&[]);
        // If the application has ended too, the close that follows says the same.
        if ends && framing == Framing::Raw && self.from_app != Direction::Ended {
            // Only a first line can be pending here, and that always fits.
            let _ = self.socket.shutdown(Shutdown::Write);
        }
        datagrams_wait && self.writable && !self.deaf && endpoint.is_between_messages(key)
    }
}
