//! The API's requests that are not connections.

use super::quotas::Permit;
use super::{Control, files};
use crate::access::{Allow, key_file};
use crate::address::Host;
use crate::request::Order;
use crate::services::has_hung_up;
use crate::shared::{Caller, Mail, Route, overloaded, refusal_for};
use data_encoding::HEXLOWER;
use minimalt_client::{Code, Refusal};
use minimalt_directory::Name;
use minimalt_io::now;
use minimalt_proto::wire::boxing::Version;
use minimalt_proto::{ServiceName, Time};
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::UnixStream;
use tokio::sync::oneshot;

const WRITE_TIMEOUT: Duration = Duration::from_secs(10);

impl Control {
    /// An admin has no `permit`.
    pub(super) async fn on_order(
        self: &Rc<Self>,
        Caller { socket, uid, .. }: Caller,
        order: Order,
        permit: Option<&Permit>,
    ) {
        let Ok(mut stream) = UnixStream::from_std(socket.into()) else { return };
        let _turn = match (&order, permit) {
            (Order::Status { .. }, Some(permit)) => {
                (Some(permit.turn.lock().await), self.statuses.acquire().await.ok())
            }
            (Order::Status { .. }, None) => (None, self.admin_statuses.acquire().await.ok()),
            _ => (None, None),
        };
        let offer = if let Order::Listen { service, .. } = order { Some(service) } else { None };
        if let Order::Forward(line) = &order
            && self.shared.policy.load().is_admin(uid)
        {
            return self.forward(stream, uid, line.clone()).await;
        }
        let is_capture = order == Order::Capture;
        let answer = self.carry_out(uid, order).await;
        if is_capture && answer.is_ok() {
            tokio::select! { () = self.capture(stream) => {} () = self.until_denied(|policy| policy.is_admin(uid)) => {} }
            return self.capturing.set(false);
        }
        let offer = offer.filter(|_| answer.is_ok());
        let text = answer.unwrap_or_else(|refusal| refusal.to_line());
        // If the application has gone or does not read, there is nobody to tell.
        let _ = tokio::time::timeout(WRITE_TIMEOUT, stream.write_all(text.as_bytes())).await;
        if let Some(service) = offer {
            tokio::select! { () = closed(&stream) => {} () = self.until_denied(|policy| policy.may_offer(&service, uid)) => {} }
            for queued in self.shared.offers.withdraw(&service) {
                self.shared.mailboxes[queued.worker].send(Mail::Withdrawn(queued.connection));
            }
        }
    }

    async fn carry_out(self: &Rc<Self>, uid: u32, order: Order) -> Result<String, Refusal> {
        if order.needs_admin() && !self.shared.policy.load().is_admin(uid) {
            return Err(
                Code::Denied.because(format!("uid {uid} is not among the daemon's admin_uids"))
            );
        }
        match order {
            Order::Status { max_tunnels } => {
                return Ok(format!("OK\n{}\n", self.status(max_tunnels).await));
            }
            Order::Lookup { host } => return self.lookup(&host).await,
            Order::Resolve { host } => return self.resolve(&host).await,
            Order::Reload => return self.reload().await,
            Order::Capture if self.capturing.replace(true) => {
                return Err(Code::Busy.because("another capture is running"));
            }
            Order::Capture | Order::Forward(_) => {}
            Order::Rekey => {
                return Ok(format!(
                    "OK tunnels={}\n",
                    self.ask_all(Mail::Rekey).await.iter().sum::<usize>()
                ));
            }
            Order::Listen { service, allow } => self.listen(uid, service, allow.into()).await?,
            Order::Puzzle { mode, bits } => {
                self.defence
                    .borrow_mut()
                    .set_mode(mode, bits)
                    .map_err(|error| Code::Busy.because(error))?;
            }
            Order::Block { network, duration } => {
                self.defence
                    .borrow_mut()
                    .block(network, duration.map_or(Time::NEVER, |span| now() + span))?;
            }
            Order::Unblock { network } => self.defence.borrow_mut().unblock(network)?,
        }
        Ok("OK\n".into())
    }

    async fn listen(
        &self,
        uid: u32,
        service: ServiceName,
        entries: Arc<[String]>,
    ) -> Result<(), Refusal> {
        let policy = self.shared.policy.load_full();
        if self.shared.host_keys.load().is_none() {
            return Err(Code::Denied.because(
                "this daemon has no key, so nobody can call it; set `key` in its configuration",
            ));
        }
        // The daemon may be able to read files that the caller cannot.
        if !policy.is_admin(uid) && entries.iter().any(|entry| key_file(entry.trim()).is_some()) {
            return Err(Code::Denied.because("only admins may name a file; list the keys instead"));
        }
        let listed = entries.clone();
        let allow = files::read(move || Allow::parse(&listed, &policy.folder))
            .await
            .map_err(|error| Code::BadRequest.because(format!("{error:#}")))?;
        self.shared.offers.open(&self.shared.policy.load(), service, uid, (entries, allow))
    }

    /// Only a certain "no" lets a proxy send in the clear.
    async fn resolve(self: &Rc<Self>, host: &str) -> Result<String, Refusal> {
        let found = self.shared.policy.load().host(host).map(|(found, _)| found);
        let known = match found {
            // A resolver would take other spellings, such as 10.5, for addresses that may have an alias.
            Err(refusal)
                if refusal.code == Code::NotFound
                    && (host.parse::<Name>().is_ok()
                        || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()) =>
            {
                false
            }
            Ok(Host::Certified(name)) if !self.shared.policy.load().is_alias(host) => {
                match self.find_name(name).await {
                    Ok(_) => true,
                    Err(miss) if miss.certain => false,
                    Err(miss) => return Err(miss.refusal),
                }
            }
            other => other.map(|_| true)?,
        };
        Ok(format!("OK known={}\n", if known { "yes" } else { "no" }))
    }

    async fn lookup(self: &Rc<Self>, host: &str) -> Result<String, Refusal> {
        let host = self.shared.policy.load().host(host)?.0;
        let route = self.find(host).await?;
        let source = match &route {
            Route::Bare(_) => "source=probe".into(),
            Route::Certified(known) => format!(
                "source=directory directory={} name={} expires={} advertised={}",
                known.source,
                known.certificate.name,
                known.expires,
                known
                    .target
                    .addresses
                    .iter()
                    .map(ToString::to_string)
                    .collect::<Vec<_>>()
                    .join(",")
            ),
        };
        let target = route.target().clone();
        let (reply, answer) = oneshot::channel();
        self.shared.mailboxes[self.shared.mailbox_for(&target)].send(Mail::Lookup(target, reply));
        let found = answer.await.map_err(|_| overloaded())?.map_err(refusal_for)?;
        let record = &found.record;
        let accepted =
            Version::ALL.into_iter().filter(|version| record.versions & version.bit() != 0);
        Ok(format!(
            "OK server={} address={} {source} ephemeral={} slot={} versions={} remaining_ms={} rtt_us={}\n",
            record.identity,
            found.address,
            HEXLOWER.encode(&record.ephemeral),
            record.slot,
            accepted.map(|version| (version as u8).to_string()).collect::<Vec<_>>().join(","),
            found.remaining.as_millis(),
            found.rtt.as_micros(),
        ))
    }
}

/// Waits for a full close. Shells and netcat half-close when their input ends, and mean nothing by it.
pub(super) async fn closed(stream: &UnixStream) {
    let hung_up = || has_hung_up(stream).then_some(()).ok_or(std::io::ErrorKind::WouldBlock.into());
    // Readability would stay set after a half-close; writability comes again with the hang-up.
    let _ = stream.async_io(Interest::WRITABLE, hung_up).await;
}
