use std::time::Duration;

/// The largest `max_delay`.
pub const MAX_DELAY: Duration = Duration::from_secs(1);

/// Whom to connect to.
#[derive(Debug, Clone)]
pub struct Dial {
    /// `KEY@ADDRESS:PORT`, a certified name, or a daemon's alias.
    pub host: String,
    pub service: String,
    /// The name of a key that the daemon or endpoint holds. Without it the caller is anonymous.
    pub user: Option<String>,
    /// Open a tunnel for this connection alone.
    pub own_tunnel: bool,
    /// How long small messages may wait to share a packet. Zero sends at once.
    pub max_delay: Duration,
    /// Send and receive datagrams as well as messages.
    pub datagrams: bool,
}

impl Dial {
    pub fn new(host: impl Into<String>, service: impl Into<String>) -> Self {
        Self {
            host: host.into(),
            service: service.into(),
            user: None,
            own_tunnel: false,
            max_delay: Duration::ZERO,
            datagrams: false,
        }
    }
}
