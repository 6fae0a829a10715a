//! A connection's datagrams, one for one with those of a UDP target.

use super::{AppSocket, Scratch, Step};
use minimalt_proto::{ConnectionKey, Delivery, Endpoint, Framing, ResetCode};
use minimalt_rpc::frame::MAX_DATAGRAM;
use std::io::{self, Read};

const READS_PER_TURN: usize = 64;

/// As UDP itself would, this drops what the socket or the connection has no room for.
pub(super) fn pump(
    target: &mut AppSocket,
    endpoint: &mut Endpoint,
    key: ConnectionKey,
    scratch: &mut Scratch,
) -> Step {
    let (mut socket, mut dead, mut more) = (&target.socket, false, true);
    let is_dead = |error: &io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
    endpoint.accept(key);
    endpoint.take_datagrams(key, |_, payload| {
        dead |= socket.send(payload).is_err_and(|error| is_dead(&error));
        target.bytes_written += payload.len() as u64;
        true
    });
    let buffer = scratch.take(MAX_DATAGRAM + 1);
    for _ in 0..READS_PER_TURN {
        match socket.read(buffer) {
            Ok(len @ ..=MAX_DATAGRAM) => {
                endpoint.send_datagram(key, 0, &buffer[..len]);
                target.bytes_read += len as u64;
            }
            Ok(_) => endpoint.reset(key, ResetCode::Aborted),
            Err(error) => {
                dead |= is_dead(&error);
                more = error.kind() != io::ErrorKind::WouldBlock;
                break;
            }
        }
    }
    match endpoint.deliver(key, Framing::Raw, |_| 0) {
        _ if dead => {
            target.error = Some(io::Error::from_raw_os_error(libc::ECONNREFUSED));
            endpoint.reset(key, ResetCode::TargetDead)
        }
        // A UDP target has no way to take a stream's bytes.
        Delivery::Blocked => endpoint.reset(key, ResetCode::Aborted),
        Delivery::End => endpoint.finish(key),
        Delivery::Waiting if endpoint.status(key).failure.is_some() => {}
        Delivery::Waiting => return if more { Step::Again } else { Step::Wait },
    }
    Step::Done
}
