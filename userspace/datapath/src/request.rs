//! One blocking netlink request, for the threads that have no runtime.

use rtnetlink::packet_core::{NLM_F_REQUEST, NetlinkHeader, NetlinkMessage, NetlinkPayload};
use rtnetlink::packet_route::RouteNetlinkMessage as Message;
use rtnetlink::sys::{Socket, SocketAddr};
use std::io;

/// `flags` has `NLM_F_DUMP` or `NLM_F_ACK`, so that the kernel marks the end of its answer.
pub(crate) fn request(socket: &Socket, message: Message, flags: u16) -> io::Result<Vec<Message>> {
    let mut header = NetlinkHeader::default();
    header.flags = NLM_F_REQUEST | flags;
    let mut message = NetlinkMessage::new(header, NetlinkPayload::InnerMessage(message));
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    socket.send_to(&bytes, &SocketAddr::new(0, 0), 0)?;

    let mut answers = Vec::new();
    loop {
        let (datagram, _) = socket.recv_from_full()?;
        let mut rest = &datagram[..];
        while let Some(len) = rest.first_chunk().map(|len| u32::from_ne_bytes(*len) as usize) {
            // A link of a kind that the parser does not know must not hide the others.
            match NetlinkMessage::deserialize(rest).map(|reply| reply.payload) {
                Ok(NetlinkPayload::InnerMessage(answer)) => answers.push(answer),
                Ok(NetlinkPayload::Error(error)) if error.code.is_some() => {
                    return Err(error.into());
                }
                Ok(NetlinkPayload::Error(_) | NetlinkPayload::Done(_)) => return Ok(answers),
                _ => {}
            }
            rest = rest.get(len.max(1).next_multiple_of(4)..).unwrap_or_default();
        }
    }
}
