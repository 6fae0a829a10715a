//! What a call and its reply put in a message's payload.

use super::CallError;
use crate::frame::MAX_PAYLOAD;
use crate::{Error, Message};
use serde::Serialize;
use std::time::Duration;

const CALL_HEADER_LEN: usize = 8;
const REPLY_HEADER_LEN: usize = 5;
const MAX_BODY: usize = MAX_PAYLOAD - CALL_HEADER_LEN;
/// In characters.
const MAX_EXPLANATION: usize = 1024;

const DONE: u8 = 0;
const FAILED: u8 = 1;
const UNKNOWN_FUNCTION: u8 = 2;
const BAD_REQUEST: u8 = 3;
const DEADLINE: u8 = 4;

/// A reply's body, or why there is none.
pub(super) type Outcome = Result<Vec<u8>, CallError>;

pub(super) fn body(value: &impl Serialize) -> Result<Vec<u8>, String> {
    let body = serde_json::to_vec(value).map_err(|error| error.to_string())?;
    match body.len() {
        ..=MAX_BODY => Ok(body),
        len => Err(format!("a body holds at most {MAX_BODY} bytes, not {len}")),
    }
}

fn split<const N: usize>(message: &Message) -> Result<([u8; N], &[u8]), Error> {
    let parts = message.payload.split_first_chunk().filter(|_| !message.is_datagram);
    let (header, rest) =
        parts.ok_or_else(|| Error::Reset("the peer sent a message that is not RPC".into()))?;
    Ok((*header, rest))
}

pub(super) fn encode_call(id: u32, allowed: Duration, body: &[u8]) -> Vec<u8> {
    // Rounded up, so that the service never gives up before the caller.
    let millis = u32::try_from(allowed.as_micros().div_ceil(1000)).unwrap_or(u32::MAX);
    [&id.to_be_bytes(), &millis.to_be_bytes(), body].concat()
}

pub(super) fn parse_call(mut message: Message) -> Result<(u32, Duration, Vec<u8>), Error> {
    let ([a, b, c, d, millis @ ..], _) = split::<CALL_HEADER_LEN>(&message)?;
    message.payload.drain(..CALL_HEADER_LEN);
    let allowed = Duration::from_millis(u32::from_be_bytes(millis).into());
    Ok((u32::from_be_bytes([a, b, c, d]), allowed, message.payload))
}

pub(super) fn encode_reply(id: u32, outcome: Outcome) -> Vec<u8> {
    let brief = |text: String| text.chars().take(MAX_EXPLANATION).collect::<String>().into_bytes();
    let (status, body) = match outcome {
        Ok(body) => (DONE, body),
        Err(CallError::UnknownFunction(_)) => (UNKNOWN_FUNCTION, Vec::new()),
        Err(CallError::BadRequest(text)) => (BAD_REQUEST, brief(text)),
        Err(CallError::Deadline) => (DEADLINE, Vec::new()),
        Err(CallError::Failed(text)) => (FAILED, brief(text)),
        Err(other) => (FAILED, brief(other.to_string())),
    };
    [&id.to_be_bytes()[..], &[status], &body].concat()
}

pub(super) fn parse_reply(message: &Message) -> Result<(u32, Outcome), Error> {
    let ([id @ .., status], body) = split::<REPLY_HEADER_LEN>(message)?;
    let text = || String::from_utf8_lossy(body).into_owned();
    let outcome = match status {
        DONE => Ok(body.to_vec()),
        UNKNOWN_FUNCTION => Err(CallError::UnknownFunction(message.function)),
        BAD_REQUEST => Err(CallError::BadRequest(text())),
        DEADLINE => Err(CallError::Deadline),
        // A status from a later version promises no more than a failure does.
        _ => Err(CallError::Failed(text())),
    };
    Ok((u32::from_be_bytes(id), outcome))
}
