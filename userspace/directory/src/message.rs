//! The directory's RPCs (§4.1). A connection carries one question and its answer.

use crate::{MAX_RECORD, Name};
use minimalt_proto::Identity;
use minimalt_proto::wire::Malformed;
use minimalt_proto::wire::codec::Reader;
use serde::{Deserialize, Serialize};
use std::sync::Arc;

pub const SERVICE: &str = "minimalt.directory";
/// A call to it sets up a tunnel and a user's secret, and is then refused like any unknown service.
pub const WARM: &str = "minimalt.warm";
/// The reason with which every directory answers a question that it does not know.
pub const UNKNOWN_QUESTION: &str = "that is no directory's RPC";
pub const MAX_MESSAGE: usize = MAX_RECORD;
const MAX_REASON: usize = 400;

const REQUEST_CERT: u16 = 1;
const GIVE_CERT: u16 = 2;
const OK: u16 = 3;
const NO_CERT: u16 = 4;
const FAILED: u16 = 5;
const REQUEST_HOST: u16 = 6;
const GIVE_SHARED: u16 = 7;
const REQUEST_REVOCATIONS: u16 = 8;
const REQUEST_REVOCATION_PART: u16 = 9;
const REVOCATIONS: u16 = 10;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Question {
    RequestCert(Name),
    /// Of the hosts that have the name, the first whose key is at least this, or else the least.
    RequestHost(Name, Identity),
    /// A registration.
    GiveCert(Arc<[u8]>),
    /// The index of the directory's revocation lists.
    RequestRevocations,
    /// This authority's list, from this offset on.
    RequestRevocationPart(Identity, u32),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Answer {
    GiveCert(Arc<[u8]>),
    /// To [`Question::RequestHost`], if other hosts have the name too.
    GiveShared(Arc<[u8]>),
    /// An index, or a part of a list.
    Revocations(Arc<[u8]>),
    Ok,
    /// It is not `certain` while a directory that has just started waits for hosts to register.
    NoCert {
        certain: bool,
    },
    Failed(String),
}

impl Question {
    /// The function and the payload.
    pub fn encode(&self) -> (u16, Vec<u8>) {
        match self {
            Self::RequestCert(name) => (REQUEST_CERT, name.as_str().into()),
            Self::RequestHost(name, from) => {
                (REQUEST_HOST, [&from.0, name.as_str().as_bytes()].concat())
            }
            Self::GiveCert(record) => (GIVE_CERT, record.to_vec()),
            Self::RequestRevocations => (REQUEST_REVOCATIONS, Vec::new()),
            Self::RequestRevocationPart(authority, offset) => {
                (REQUEST_REVOCATION_PART, [&authority.0[..], &offset.to_be_bytes()].concat())
            }
        }
    }

    pub fn parse(function: u16, payload: &[u8]) -> Result<Self, Malformed> {
        match function {
            REQUEST_CERT => Name::from_bytes(payload).map(Self::RequestCert).map_err(|_| Malformed),
            REQUEST_HOST => {
                let (from, name) = payload.split_first_chunk().ok_or(Malformed)?;
                Ok(Self::RequestHost(
                    Name::from_bytes(name).map_err(|_| Malformed)?,
                    Identity(*from),
                ))
            }
            GIVE_CERT => Ok(Self::GiveCert(payload.into())),
            REQUEST_REVOCATIONS => Ok(Self::RequestRevocations),
            REQUEST_REVOCATION_PART => {
                let mut fields = Reader(payload);
                let authority = Identity(fields.array()?);
                Ok(Self::RequestRevocationPart(authority, u32::from_be_bytes(fields.array()?)))
            }
            _ => Err(Malformed),
        }
    }
}

impl Answer {
    pub fn encode(&self) -> (u16, &[u8]) {
        match self {
            Self::GiveCert(record) => (GIVE_CERT, record),
            Self::GiveShared(record) => (GIVE_SHARED, record),
            Self::Revocations(bytes) => (REVOCATIONS, bytes),
            Self::Ok => (OK, &[]),
            Self::NoCert { certain } => (NO_CERT, if *certain { &[1] } else { &[0] }),
            Self::Failed(reason) => (FAILED, reason.as_bytes()),
        }
    }

    /// A reason comes out short, and safe to print.
    pub fn parse(function: u16, payload: &[u8]) -> Self {
        match function {
            GIVE_CERT => Self::GiveCert(payload.into()),
            GIVE_SHARED => Self::GiveShared(payload.into()),
            REVOCATIONS => Self::Revocations(payload.into()),
            OK => Self::Ok,
            NO_CERT => Self::NoCert { certain: payload.first() == Some(&1) },
            FAILED => {
                let printable =
                    |byte: &u8| if (b' '..=b'~').contains(byte) { *byte as char } else { '?' };
                Self::Failed(payload.iter().take(MAX_REASON).map(printable).collect())
            }
            _ => Self::Failed(format!("it answered with the unknown function {function}")),
        }
    }
}
