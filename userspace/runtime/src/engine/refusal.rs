use minimalt_proto::{Failure, ResetCode, ServiceName};
use minimalt_rpc::{Code, Refusal};

pub fn parse_service(text: &str) -> Result<ServiceName, Refusal> {
    text.parse().map_err(|error| Code::BadRequest.because(format!("{text:?}: {error}")))
}

pub fn refusal_for(failure: Failure) -> Refusal {
    let code = match failure {
        _ if failure.may_have_delivered() => Code::UnknownOutcome,
        Failure::Refused(ResetCode::Busy) => Code::Busy,
        Failure::Refused(_) | Failure::Incompatible | Failure::NeedsOneTimeIds => Code::Refused,
        Failure::KeyLivesTooLong { .. } | Failure::ServerRevoked => Code::Untrusted,
        Failure::Timeout => Code::Timeout,
        Failure::NoRoute => Code::NotFound,
        Failure::InvalidKey => Code::BadRequest,
        _ => Code::Busy,
    };
    code.because(failure)
}
