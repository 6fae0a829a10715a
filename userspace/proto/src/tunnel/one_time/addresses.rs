//! One-time addresses. A host behind an access router grants an address with each token, and its
//! packets come from all over its site's prefix.
//!
//! The tunnel's path keeps the address that it was set up with, which stands for the whole prefix.
//! So validation, credit and congestion control need know nothing of this.

use super::SMALL_GRANT;
use crate::context::Context;
use crate::limits::MAX_GRANTED_ADDRESSES;
use crate::tunnel::Core;
use crate::wire::codec::Writer;
use crate::wire::frame::write_site_tokens;
use crate::wire::prefix::{Prefix, Suffix, TRAILER_PORT};
use crate::wire::token::Token;
use crate::{Origin, Path, Via};
use std::net::IpAddr;

/// Writes up to `count` tokens with their addresses, and returns how many. With none it still
/// names the prefix.
pub(super) fn grant(
    cx: &mut Context,
    out: &mut Writer,
    first: u64,
    tokens: impl Iterator<Item = Token>,
    count: usize,
) -> usize {
    let platform = &mut cx.host.platform;
    // Bulk must not take the last addresses, or peers would run out and show their IDs.
    let most =
        if platform.has_spare_addresses() { MAX_GRANTED_ADDRESSES } else { SMALL_GRANT as usize };
    let Some(addresses) = platform.take_addresses(count.min(most)) else { return 0 };
    let bind =
        |(suffix, token): (&Suffix, _)| (token, suffix.bound_to(&token, &addresses.binding_key));
    write_site_tokens(
        out,
        first,
        addresses.prefix,
        addresses.suffixes.iter().zip(tokens).map(bind),
    );
    addresses.suffixes.len()
}

impl Core {
    /// The peer's prefix, if it covers this path. A peer can thus direct packets only to a prefix
    /// that has the address at which it was called, or which it must prove.
    fn prefix_over(&self, path: Path) -> Option<Prefix> {
        let prefix = self.one_time.as_ref()?.peer_prefix?;
        (path.via == Via::Udp && prefix.contains(path.remote.ip())).then_some(prefix)
    }

    pub fn peer_prefix(&self) -> Option<Prefix> {
        self.prefix_over(self.path.active())
    }

    pub(super) fn set_peer_prefix(&mut self, cx: &mut Context, prefix: Option<Prefix>) {
        if let Some((ids, mut account)) = self.charged(cx) {
            ids.pool.clear(&mut account);
            ids.peer_prefix = prefix;
        }
        self.update_gate(cx);
    }

    pub fn uses_one_time_addresses(&self) -> bool {
        self.one_time
            .as_ref()
            .is_some_and(|ids| ids.grants_addresses || self.peer_prefix().is_some())
    }

    /// The address that limits count the peer by.
    pub fn source(&self) -> IpAddr {
        self.peer_prefix().map_or(self.path.peer().ip(), |prefix| prefix.network().into())
    }

    /// Where a packet for `path` goes, if its token came with `suffix`, and any trailer for it.
    pub(in crate::tunnel) fn destination(
        &self,
        cx: &Context,
        path: Path,
        suffix: Suffix,
    ) -> (Path, Option<Suffix>) {
        match self.prefix_over(path) {
            None => (path, None),
            // Only packets with one destination can be sent as a batch, which doubles the rate.
            Some(prefix) if cx.host.platform.is_routed(path) => {
                let joined = prefix.confine(suffix);
                (Path { remote: (path.remote.ip(), TRAILER_PORT).into(), ..path }, Some(joined))
            }
            Some(prefix) => (Path { remote: prefix.join(suffix), ..path }, None),
        }
    }

    /// Counts a packet from the peer's prefix as one from the path's own address.
    pub(in crate::tunnel) fn origin(&self, from: Origin) -> Origin {
        match self.prefix_over(from.path).and_then(|_| self.peer_prefix()) {
            // Its packets are spread over all workers, so none is a better home.
            Some(_) => Origin {
                path: Path { remote: self.path.peer(), ..from.path },
                reader: None,
                ..from
            },
            None => from,
        }
    }
}
