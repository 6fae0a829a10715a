//! The resolver's calls to directories.

use super::Core;
use crate::engine::command::CallReply;
use crate::engine::{ExchangeError, Exchanges, explained_refusal, send_last};
use minimalt_directory::{Answer, Question, Route, SERVICE, WARM};
use minimalt_proto::{ConnectionKey, Endpoint, Failure, Identity, ResetCode, Time};
use minimalt_rpc::Code;
use minimalt_sodium::SigningKey;
use std::sync::Arc;

#[derive(Default)]
pub(super) struct Calls(Exchanges<(CallReply, Identity)>);

impl Calls {
    pub fn start<C: Send + 'static>(
        &mut self,
        core: &mut Core<C>,
        route: &Route,
        user: Option<Arc<SigningKey>>,
        question: Option<Question>,
        reply: CallReply,
    ) {
        let service = if question.is_some() { SERVICE } else { WARM };
        match core.connect(route, service.parse().expect("both are service names"), user, false) {
            Ok(key) => {
                if let Some((function, payload)) = question.as_ref().map(Question::encode) {
                    send_last(&mut core.endpoint, key, (function, &payload));
                }
                self.0.insert(key, (reply, route.target().identity), core.now);
                self.on_changed(&mut core.endpoint, key);
            }
            Err(refusal) => drop(reply.send(Err(refusal))),
        }
    }

    pub fn keys(&self) -> impl Iterator<Item = ConnectionKey> {
        self.0.keys()
    }

    pub fn on_changed(&mut self, endpoint: &mut Endpoint, key: ConnectionKey) {
        let Some(((reply, server), outcome)) = self.0.poll(endpoint, key) else { return };
        endpoint.release(key);
        let _ = reply.send(match outcome {
            Ok((function, payload)) => Ok(Answer::parse(function, &payload)),
            Err(ExchangeError::Failed(Failure::Refused(ResetCode::NoSuchService))) => {
                Ok(Answer::Failed("it is no directory; see its `roles`".into()))
            }
            Err(ExchangeError::Failed(failure)) => {
                Err(explained_refusal(endpoint, failure, Some(server)))
            }
            Err(ExchangeError::Malformed) => {
                Err(Code::Refused.because("it does not speak as a directory does"))
            }
        });
    }

    /// Gives up the calls that will have expired by `time`.
    pub fn expire(&mut self, endpoint: &mut Endpoint, time: Time) {
        for (reply, server) in self.0.expire(endpoint, time) {
            let _ = reply.send(Err(explained_refusal(endpoint, Failure::Timeout, Some(server))));
        }
    }
}
