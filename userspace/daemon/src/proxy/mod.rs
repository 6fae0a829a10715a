//! Listeners for programs that know nothing of the API. The daemon runs those of its `[forward]` and
//! `[socks]` tables, and the commands of the same names share the public parts.

mod destination;
mod dialler;
mod entrance;
mod flows;
mod plain;
mod router;
mod seen;
mod socks;
mod socks5;
mod tables;
mod udp_listener;

pub use destination::Destination;
pub use dialler::{Dialled, Dialler, tcp_socket};
pub use flows::MAX_FLOWS;
pub use router::{Router, Way};
pub use socks::FIRST_BYTES_WAIT;
pub use socks5::{Waiting, negotiate};
pub(crate) use tables::{Prepared, Proxies, SavedProxy};
pub use udp_listener::{Ends, UdpListener};
