//! Peers' calls to this host's directory.

use super::{ApiServer, Core};
use crate::shared::ControlRequest;
use minimalt_directory::{Answer, Question, UNKNOWN_QUESTION};
use minimalt_proto::{ConnectionKey, Identity, Incoming};
use minimalt_runtime::engine::{Exchanges, send_last};

/// Those that are still arriving, each with its asker's key.
pub(super) type Arriving = Exchanges<Option<Identity>>;

pub(super) fn answer(core: &mut Core, connection: ConnectionKey, answer: &Answer) {
    send_last(&mut core.endpoint, connection, answer.encode());
    core.endpoint.release(connection);
}

impl ApiServer {
    pub(super) fn accept_question(&mut self, core: &mut Core, incoming: &Incoming) {
        core.endpoint.accept(incoming.connection);
        self.questions.insert(incoming.connection, incoming.user, core.now);
        self.on_question_changed(core, incoming.connection);
    }

    pub(super) fn on_question_changed(&mut self, core: &mut Core, connection: ConnectionKey) {
        let (shared, arrived) = (&self.shared, self.questions.poll(&mut core.endpoint, connection));
        let Some((asker, outcome)) = arrived else { return };
        let Ok((function, payload)) = outcome else { return core.endpoint.release(connection) };
        let Ok(question) = Question::parse(function, &payload) else {
            return answer(core, connection, &Answer::Failed(UNKNOWN_QUESTION.into()));
        };
        if let Some(ready) = shared.directory.answer_at_once(asker, &question) {
            return answer(core, connection, &ready);
        }
        let is_registration = matches!(question, Question::GiveCert(_));
        let permits =
            if is_registration { &shared.registration_permits } else { &shared.lookup_permits };
        let request = |permit| ControlRequest::Question {
            worker: core.index,
            connection,
            asker,
            question,
            permit,
        };
        if !permits
            .clone()
            .try_acquire_owned()
            .is_ok_and(|permit| shared.control.try_send(request(permit)).is_ok())
        {
            if is_registration {
                shared.directory.may_have_missed_hosts();
            }
            answer(core, connection, &Answer::Failed("the directory is too busy".into()));
        }
    }
}
