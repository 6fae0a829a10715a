//! Connections whose application is the daemon itself: one message to a directory, and one back.

use super::{ConnectionOwner, Worker};
use crate::shared::{Errand, Route, Wish, refusal_for};
use minimalt_client::frame::{HEADER_LEN, Header};
use minimalt_client::{Code, Refusal};
use minimalt_directory::{Answer, MAX_MESSAGE, Question};
use minimalt_proto::{
    ConnectionKey, Delivery, Failure, Framing, Identity, Incoming, ResetCode, Time,
};
use std::io::IoSlice;
use std::time::Duration;
use tokio::sync::oneshot;

const CALL_TIMEOUT: Duration = Duration::from_secs(10);

type Reply = oneshot::Sender<Result<Answer, Refusal>>;

enum Part {
    Asking(Reply),
    /// The asker's user key.
    Listening(Option<Identity>),
    /// The control plane has the question.
    Thinking,
}

pub(super) struct Call {
    part: Part,
    received: Vec<u8>,
    expires: Time,
}

/// The function and payload, if this is exactly one message.
fn only_message(bytes: &[u8]) -> Option<(u16, &[u8])> {
    let (header, payload) = bytes.split_first_chunk()?;
    let header = Header::parse(*header).ok().filter(|header| header.len == payload.len())?;
    Some((header.function, payload))
}

impl Worker {
    fn begin_call(&mut self, connection: ConnectionKey, part: Part) {
        self.holders.insert(connection, ConnectionOwner::Call);
        self.calls.insert(
            connection,
            Call { part, received: Vec::new(), expires: self.now + CALL_TIMEOUT },
        );
        self.advance_call(connection);
    }

    fn end_call(&mut self, connection: ConnectionKey, outcome: Result<Answer, Refusal>) {
        if let Some(call) = self.calls.remove(&connection) {
            self.release(connection);
            if let Part::Asking(reply) = call.part {
                drop(reply.send(outcome));
            }
        }
    }

    fn say_once(&mut self, connection: ConnectionKey, (function, payload): (u16, &[u8])) {
        self.endpoint.begin_message(connection, function, payload.len());
        self.endpoint.write(connection, payload);
        self.endpoint.finish(connection);
    }

    pub(super) fn call(
        &mut self,
        route: &Route,
        wish: Wish,
        question: Option<Question>,
        reply: Reply,
    ) {
        match self.dial(route, wish) {
            Ok(connection) => {
                question.iter().for_each(|question| self.say_once(connection, question.encode()));
                self.begin_call(connection, Part::Asking(reply));
            }
            Err(refusal) => drop(reply.send(Err(refusal))),
        }
    }

    pub(super) fn take_call(&mut self, incoming: &Incoming) {
        self.endpoint.accept(incoming.connection);
        self.begin_call(incoming.connection, Part::Listening(incoming.user));
    }

    pub(super) fn advance_call(&mut self, connection: ConnectionKey) {
        let Some(Call { part, received, .. }) = self.calls.get_mut(&connection) else { return };
        let take = |slices: &[IoSlice]| {
            let len = slices.iter().map(|slice| slice.len()).sum();
            if received.len() + len > HEADER_LEN + MAX_MESSAGE {
                return 0;
            }
            slices.iter().for_each(|slice| received.extend_from_slice(slice));
            len
        };
        let delivery = self.endpoint.deliver(connection, Framing::Framed, take);
        let malformed = || Code::Refused.because("it does not speak as a directory does");
        let outcome = match (self.endpoint.status(connection).failure, delivery, &*part) {
            (Some(Failure::Refused(ResetCode::NoSuchService)), ..) => {
                Ok(Answer::Failed("it is no directory; see its `roles`".into()))
            }
            (Some(failure), ..) => Err(refusal_for(failure)),
            (_, Delivery::Waiting, _) | (.., Part::Thinking) => return,
            (_, Delivery::Blocked, _) => Err(malformed()),
            (_, Delivery::End, Part::Asking(_)) => only_message(received)
                .map(|(function, payload)| Answer::parse(function, payload))
                .ok_or_else(malformed),
            (_, Delivery::End, &Part::Listening(asker)) => {
                let question = only_message(received)
                    .and_then(|(function, payload)| Question::parse(function, payload).ok());
                *part = Part::Thinking;
                return self.on_question(connection, asker, question);
            }
        };
        self.end_call(connection, outcome);
    }

    fn on_question(
        &mut self,
        connection: ConnectionKey,
        asker: Option<Identity>,
        question: Option<Question>,
    ) {
        let Some(question) = question else {
            return self.answer(connection, &Answer::Failed("that is no directory's RPC".into()));
        };
        let directory = &self.shared.directory;
        if let Question::RequestCert(name) = &question {
            directory.count_request();
            if let Some(record) = directory.find(name, self.now).filter(|record| !record.is_empty())
            {
                return self.answer(connection, &Answer::GiveCert(record));
            }
        }
        let is_registration = matches!(question, Question::GiveCert(_));
        if is_registration && asker.is_none() {
            return self.answer(
                connection,
                &Answer::Failed("only the key that is certified may register".into()),
            );
        }
        let turns =
            if is_registration { &directory.registration_turns } else { &directory.lookup_turns };
        let errand =
            |turn| Errand::Question { worker: self.index, connection, asker, question, turn };
        if !turns
            .clone()
            .try_acquire_owned()
            .is_ok_and(|turn| self.shared.control.try_send(errand(turn)).is_ok())
        {
            if is_registration {
                directory.may_have_missed_hosts(self.now);
            }
            self.answer(connection, &Answer::Failed("the directory is too busy".into()));
        }
    }

    pub(super) fn answer(&mut self, connection: ConnectionKey, answer: &Answer) {
        if self.calls.remove(&connection).is_some() {
            self.say_once(connection, answer.encode());
            self.release(connection);
        }
    }

    /// Gives up the calls that would have expired by `time`.
    pub(super) fn abandon_calls(&mut self, time: Time) {
        let expired = self.calls.iter().filter(|(_, call)| call.expires <= time);
        for connection in expired.map(|(connection, _)| *connection).collect::<Vec<_>>() {
            self.end_call(connection, Err(refusal_for(Failure::Timeout)));
        }
    }
}
