//! Finding hosts, and certified names (§3.4): certificates, service records, the resolver and its
//! cache, registration, and the directory itself. `docs/names.md` has the formats.

#[cfg(feature = "server")]
pub mod authority;
mod cache;
mod certificate;
mod date;
mod distrust;
mod host;
mod message;
mod name;
mod place;
mod record;
mod registration;
mod resolver;
mod revocation;
mod revocation_list;
mod route;
#[cfg(feature = "server")]
pub mod server;
mod settings;
mod trust;

pub use cache::{Miss, SavedRoute};
pub use certificate::Certificate;
pub use date::{Date, wall_clock};
pub use distrust::Distrust;
pub use host::{DEFAULT_PORT, Host, HostAddress, NamedHost};
pub use message::{Answer, MAX_MESSAGE, Question, SERVICE, UNKNOWN_QUESTION, WARM};
pub use name::{Name, NameError};
pub use place::Place;
pub use record::{MAX_ADDRESSES, MAX_RECORD, ServiceRecord};
pub use registration::Registration;
pub use resolver::Resolver;
pub use revocation::Revocations;
pub use revocation_list::RevocationList;
pub use route::{Route, Verified};
pub use settings::{LocalDirectory, Settings, Transport};
pub use trust::{AuthorityId, CLOCK_SKEW, Trust};
