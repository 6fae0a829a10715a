use minimalt_io::{Routes, ip_and_udp_headers};
use minimalt_proto::limits::BASE_PACKET;
use minimalt_proto::{Attempt, Endpoint, Failure, Identity, ResetCode, Seen, ServiceName, Via};
use minimalt_rpc::{Code, Refusal};

/// More would not fit in a line.
const MAX_ADDRESSES_SHOWN: usize = 3;

pub fn parse_service(text: &str) -> Result<ServiceName, Refusal> {
    text.parse().map_err(|error| Code::BadRequest.because(format!("{text:?}: {error}")))
}

pub fn refusal_for(failure: Failure) -> Refusal {
    let code = match failure {
        _ if failure.may_have_delivered() => Code::UnknownOutcome,
        Failure::Refused(ResetCode::Busy) => Code::Busy,
        Failure::Refused(_)
        | Failure::Incompatible
        | Failure::NeedsOneTimeIds
        | Failure::ServerBrokeProtocol
        | Failure::NeedsPostQuantum
        | Failure::ServerNeedsPostQuantum => Code::Refused,
        Failure::KeyLivesTooLong { .. } | Failure::ServerRevoked => Code::Untrusted,
        Failure::Timeout => Code::Timeout,
        Failure::NoRoute => Code::NotFound,
        Failure::InvalidKey => Code::BadRequest,
        _ => Code::Busy,
    };
    code.because(failure)
}

fn describe(&Attempt { path, seen }: &Attempt) -> String {
    let way = match path.via {
        Via::TcpClient { port } if port != path.remote.port() => format!("TCP port {port}"),
        Via::Udp => "UDP".into(),
        _ => "TCP".into(),
    };
    let headers = ip_and_udp_headers(path.remote.is_ipv6());
    let room = Routes::max_packet(path).filter(|room| path.via == Via::Udp && *room < BASE_PACKET);
    match (room, seen) {
        (Some(room), _) => {
            format!("{way}: the MTU is {}, and must be {}", room + headers, BASE_PACKET + headers)
        }
        (_, Seen::Nothing) => format!("{way}: no answer"),
        (_, Seen::PortClosed) => format!("{way}: port closed"),
        (_, Seen::Connected) => format!("{way}: connected, but no answer"),
        (_, Seen::Puzzle) => format!("{way}: only a puzzle"),
    }
}

/// As [`refusal_for`], with what has been tried if the server has not been answering.
pub fn explained_refusal(
    endpoint: &Endpoint,
    failure: Failure,
    server: Option<Identity>,
) -> Refusal {
    let mut refusal = refusal_for(failure);
    let is_silence = matches!(failure, Failure::Timeout | Failure::UnknownOutcome(_));
    let attempts =
        server.filter(|_| is_silence).map_or(&[][..], |server| endpoint.attempts(&server));
    let mut addresses = Vec::new();
    for Attempt { path, .. } in attempts {
        addresses.extend(Some(path.remote).filter(|remote| !addresses.contains(remote)));
    }
    let shown = addresses.iter().take(MAX_ADDRESSES_SHOWN).map(|address| {
        let ways = attempts.iter().filter(|attempt| attempt.path.remote == *address).map(describe);
        format!("{address} ({})", Vec::from_iter(ways).join("; "))
    });
    let more = addresses.len().saturating_sub(MAX_ADDRESSES_SHOWN);
    let tried = Vec::from_iter(shown.chain((more > 0).then(|| format!("and {more} more"))));
    if !tried.is_empty() {
        refusal.explanation += &format!(". Tried {}", tried.join(", "));
    }
    refusal
}
