use crate::{Date, Name};
use minimalt_proto::Identity;

/// Why a record or a certificate is not believed.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Distrust {
    #[error("its record is altered or damaged: a signature does not hold")]
    Altered,
    #[error("its record is in a format that this minimalt does not read; upgrade")]
    UnknownFormat,
    #[error("the record given for it is that of {0}")]
    OtherName(Name),
    #[error("its X.509 certificate is not valid for that name")]
    WrongName,
    #[error("its certificate is not from a trusted CA; add the CA's file to `trust`")]
    UnknownCa,
    #[error(
        "its certificate expired at {not_after}, and the time here is {now}; renew it, or set the clock"
    )]
    Expired { not_after: Date, now: Date },
    #[error(
        "its certificate is not valid until {not_before}, and the time here is {now}; set the clock"
    )]
    NotYetValid { not_before: Date, now: Date },
    #[error("its key {0} is revoked")]
    Revoked(Identity),
    #[error(
        "its X.509 certificate is a CA's, as openssl's self-signed ones are; make it with `-addext basicConstraints=critical,CA:FALSE`"
    )]
    LeafIsCa,
    #[error("its X.509 chain is unusable: {0}")]
    BadChain(String),
}
