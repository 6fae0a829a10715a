//! LISTEN: offers a service until the socket closes, or a reload forbids it.

use super::exchange::Exchange;
use super::files;
use super::reload::Reloader;
use crate::config::{Allow, key_file};
use crate::server::{Command, Node};
use crate::shared::Shared;
use minimalt_proto::ServiceName;
use minimalt_rpc::{Code, Refusal};
use std::sync::Arc;

async fn open(
    node: &Node,
    shared: &Shared,
    uid: u32,
    service: ServiceName,
    entries: Arc<[String]>,
) -> Result<(), Refusal> {
    let policy = shared.policy.load_full();
    if node.identity().is_none() {
        return Err(Code::Denied.because(
            "this daemon has no key, so nobody can call it; set `key` in its configuration",
        ));
    }
    // The daemon may be able to read files that the caller cannot.
    if !policy.is_admin(uid) && entries.iter().any(|entry| key_file(entry.trim()).is_some()) {
        return Err(Code::Denied.because("only admins may name a file; list the keys instead"));
    }
    let listed = entries.clone();
    let allow = files::read(move || Allow::parse(&listed, &policy.folder)).await;
    let allow = allow.map_err(|error| Code::BadRequest.because(format!("{error:#}")))?;
    shared.offers.open(&shared.policy.load(), service, uid, (entries, allow))
}

pub(super) async fn listen(
    (node, shared, reloader): (&Node, &Shared, &Reloader),
    exchange: &Exchange,
    service: ServiceName,
    entries: &[String],
) -> Result<(), Refusal> {
    if !exchange.is_answered() {
        open(node, shared, exchange.uid, service, entries.into()).await?;
        exchange.answer("OK\n");
    }
    let follow = async {
        let _ = exchange.flush().await;
        while let Some(line) = exchange.next_line().await {
            if let Some((Ok(user), label)) =
                line.split_once(' ').map(|(key, label)| (key.parse(), label))
            {
                shared.offers.set_label(&service, user, label.trim());
            }
        }
        exchange.socket.until_closed().await
    };
    let denied = reloader.until_denied(|policy| policy.may_offer(&service, exchange.uid));
    tokio::select! { () = follow => {}, () = denied => {} }
    for queued in shared.offers.withdraw(&service) {
        node.send(queued.worker, Command::Withdrawn(queued.connection));
    }
    Ok(())
}
