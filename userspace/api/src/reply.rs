//! The `OK` lines that answer commands. Those of connections are [`Fields`].

use minimalt_rpc::{Error, Fields};
use std::net::SocketAddr;

macro_rules! replies {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $type:ty,)* })*) => {$(
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq, Eq)]
        pub struct $name {
            $(pub $field: $type,)*
        }

        impl $name {
            pub fn parse(fields: &Fields) -> Result<Self, Error> {
                let missing = |key| Error::Invalid(format!("the daemon's answer has no {key}"));
                Ok(Self {$(
                    $field: (fields.get(stringify!($field)).and_then(|text| text.parse().ok()))
                        .ok_or_else(|| missing(stringify!($field)))?,
                )*})
            }
        }

        /// The words that follow `OK`.
        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                f.write_str(&[$(format!("{}={}", stringify!($field), self.$field)),*].join(" "))
            }
        }
    )*};
}

replies! {
    /// To `LOOKUP`. `versions` is a list with commas.
    Found {
        server: String,
        address: SocketAddr,
        source: String,
        ephemeral: String,
        slot: u8,
        versions: String,
        remaining_ms: u64,
        rtt_us: u64,
    }
    /// Follows [`Found`] on the same line, for a certified name.
    Certified { directory: String, name: String, expires: String, advertised: String, }
    /// `known` is `yes` or `no`.
    Resolved { known: String, }
    Rekeyed { tunnels: usize, }
    /// `restart` lists the settings that only a restart applies.
    Reloaded { reset: usize, restart: String, }
}
