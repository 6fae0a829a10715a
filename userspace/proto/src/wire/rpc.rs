//! The ordered RPCs that make up each direction of a connection.

use super::Malformed;
use super::codec::Reader;
use crate::limits::{MAX_CONTROL_RPC, MAX_MESSAGE};
use crate::{Identity, ServiceName};
use serde::{Deserialize, Serialize};

pub const HEADER_LEN: usize = 7;
/// Marks a control RPC that a receiver must understand or reset the connection.
pub const CRITICAL: u16 = 0x8000;

pub const CREATE: u16 = CRITICAL | 1;
pub const CREATE_AUTH: u16 = CRITICAL | 2;
/// The paper's `ack`: the service took the connection.
pub const ACCEPT: u16 = CRITICAL | 3;
/// On connection 0: the server's new record.
pub const GIVE_CERT: u16 = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RpcHeader {
    /// For the protocol itself. All others are the application's calls.
    pub control: bool,
    pub function: u16,
    pub len: u32,
}

impl RpcHeader {
    /// A call's header is that of a message on a framed Unix socket, so it passes straight through.
    pub fn encode(&self) -> [u8; HEADER_LEN] {
        let ([f0, f1], [l0, l1, l2, l3]) = (self.function.to_be_bytes(), self.len.to_be_bytes());
        [self.control.into(), f0, f1, l0, l1, l2, l3]
    }

    pub fn parse([kind, f0, f1, len @ ..]: [u8; HEADER_LEN]) -> Result<Self, Malformed> {
        let (function, len) = (u16::from_be_bytes([f0, f1]), u32::from_be_bytes(len));
        match (kind, len as usize) {
            (0, ..=MAX_MESSAGE) => Ok(Self { control: false, function, len }),
            (1, ..=MAX_CONTROL_RPC) => Ok(Self { control: true, function, len }),
            _ => Err(Malformed),
        }
    }
}

/// The body of `create`, or with a user and authenticator, of `createAuth`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Create {
    pub service: ServiceName,
    pub user: Option<(Identity, [u8; 32])>,
}

impl Create {
    /// The whole RPC, header included.
    pub fn encode(&self) -> Vec<u8> {
        let name = self.service.as_str().as_bytes();
        let function = if self.user.is_some() { CREATE_AUTH } else { CREATE };
        let len = 1 + name.len() + self.user.map_or(0, |_| 64);
        let mut rpc = Vec::with_capacity(HEADER_LEN + len);
        rpc.extend(RpcHeader { control: true, function, len: len as u32 }.encode());
        rpc.push(name.len() as u8);
        rpc.extend(name);
        if let Some((user, authenticator)) = self.user {
            rpc.extend(user.0.iter().chain(&authenticator));
        }
        rpc
    }

    pub fn parse(function: u16, body: &[u8]) -> Result<Self, Malformed> {
        let mut body = Reader(body);
        let name_len = body.byte()?;
        let name = str::from_utf8(body.bytes(name_len.into())?).map_err(|_| Malformed)?;
        let user = match function {
            CREATE => None,
            CREATE_AUTH => Some((Identity(body.array()?), body.array()?)),
            _ => return Err(Malformed),
        };
        Ok(Self { service: name.parse().map_err(|_| Malformed)?, user })
    }
}

/// Why a connection ended early. All but `Aborted` and `TargetDead` are the paper's `refuse`, and
/// promise that the service got nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum ResetCode {
    Aborted = 0,
    NoSuchService = 1,
    NotAllowed = 2,
    BadAuthenticator = 3,
    ServiceDown = 4,
    Busy = 5,
    Revoked = 6,
    /// A datagram was sent to the service's target, where nothing listens.
    TargetDead = 7,
}

impl ResetCode {
    pub fn is_refusal(self) -> bool {
        !matches!(self, Self::Aborted | Self::TargetDead)
    }

    /// An unknown code promises nothing.
    pub fn from_wire(code: u8) -> Self {
        use ResetCode::*;
        let codes =
            [NoSuchService, NotAllowed, BadAuthenticator, ServiceDown, Busy, Revoked, TargetDead];
        codes.into_iter().find(|known| *known as u8 == code).unwrap_or(Aborted)
    }
}
