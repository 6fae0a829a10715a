//! Who may do what: services, user keys, aliases and admins.

use super::file::File;
use super::forms::Uid;
use super::relay::RelayPolicy;
use super::{
    Allow, ProxyKind, ProxyTable, StreamAddress, Warning, locate, naming, proxies, relay, router,
};
use anyhow::{Context, Result, anyhow, ensure};
use foldhash::HashMap;
use minimalt_directory::server::Roles;
use minimalt_directory::{Host, Settings};
use minimalt_proto::{Identity, ResetCode, ServiceName};
use minimalt_rpc::{Code, MAX_DELAY, Refusal};
use minimalt_sodium::SigningKey;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

/// Stands for the configuration as a caller, which may use any of its users. It is no account's.
pub const CONFIGURED_UID: u32 = u32::MAX;

#[derive(Clone)]
pub struct Service {
    pub to: Option<StreamAddress>,
    pub uids: Vec<u32>,
    pub allow: Allow,
    pub proxy_protocol: bool,
    pub max_delay: Duration,
}

#[derive(Clone)]
struct User {
    key: Arc<SigningKey>,
    uids: Vec<u32>,
}

impl User {
    fn serves(&self, uid: u32) -> bool {
        uid == CONFIGURED_UID || self.uids.contains(&uid)
    }
}

#[derive(Clone)]
struct Alias {
    address: Host,
    user: Option<String>,
    warm: bool,
}

#[derive(Clone)]
pub struct Policy {
    pub names: Arc<Settings>,
    /// `None` unless this host is a directory.
    pub directory: Option<Arc<Roles>>,
    /// `None` unless this host is a relay.
    pub relay: Option<RelayPolicy>,
    /// The hosts of an access router.
    pub router_allow: Option<Allow>,
    pub services: HashMap<ServiceName, Service>,
    pub proxies: Vec<ProxyTable>,
    /// The files of CAs' lists that this host reads itself.
    pub revocation_files: Vec<PathBuf>,
    /// Where relative paths start.
    pub folder: PathBuf,
    pub warnings: Vec<Warning>,
    admin_uids: Vec<u32>,
    users: HashMap<String, User>,
    aliases: HashMap<String, Alias>,
}

/// Names match whatever their letter case or trailing dot, and addresses however they are spelt.
fn fold(name: &str) -> String {
    match name.trim_matches(['[', ']']).parse::<std::net::IpAddr>() {
        Ok(address) => address.to_canonical().to_string(),
        Err(_) => name.trim_end_matches('.').to_lowercase(),
    }
}

fn numbers(uids: Vec<Uid>) -> Vec<u32> {
    uids.into_iter().map(|uid| uid.0).collect()
}

fn by_name<F, T>(
    table: &str,
    entries: impl IntoIterator<Item = (String, F)>,
    mut convert: impl FnMut(F) -> Result<T>,
) -> Result<HashMap<String, T>> {
    let mut named = HashMap::default();
    for (name, entry) in entries {
        let usable = !name.is_empty() && !name.contains(|c: char| c.is_whitespace() || c == '@');
        ensure!(usable, "[{table}.{name:?}]: a name has no spaces and no @");
        let value = convert(entry).with_context(|| format!("[{table}.{name}]"))?;
        ensure!(
            named.insert(fold(&name), value).is_none(),
            "[{table}.{name}] is there twice, in different case"
        );
    }
    Ok(named)
}

impl Policy {
    pub(super) fn new(file: File, folder: &Path, own: Option<Identity>) -> Result<Self> {
        let own_uid = match &file.run_as {
            Some(name) => super::account(name)?.uid,
            None => nix::unistd::geteuid(),
        }
        .as_raw();
        let mut warnings = Vec::new();
        let names = Arc::new(naming::settings(&file, folder, own, &mut warnings)?);
        let directory = naming::roles(&file, folder)?.map(Arc::new);
        let relay = relay::policy(&file, folder, &mut warnings)?;
        let router_allow = router::allow(&file, folder, &mut warnings)?;
        let users = by_name("user", file.user, |user| {
            Ok(User {
                key: Arc::new(super::read_key(&locate(folder, user.key))?),
                uids: numbers(user.uids),
            })
        })?;
        let aliases = by_name("host", file.host, |host| {
            if let Some(user) = &host.user {
                ensure!(users.contains_key(&fold(user)), "there is no [user.{user}]");
            }
            Ok(Alias { address: host.address.0, user: host.user, warm: host.warm })
        })?;
        let services = by_name("service", file.service, |service| {
            let to = service.to.map(|to| match to.0 {
                StreamAddress::Unix(path) => StreamAddress::Unix(locate(folder, path)),
                tcp => tcp,
            });
            ensure!(
                to.is_none() || service.uids.is_empty(),
                "it has both `to` and `uids`; keep one"
            );
            let is_stream = matches!(to, Some(StreamAddress::Tcp(_) | StreamAddress::Unix(_)));
            ensure!(
                is_stream || !service.proxy_protocol,
                "`proxy_protocol` needs a tcp: or unix: target in `to`"
            );
            ensure!(service.max_delay <= MAX_DELAY, "`max_delay` is at most {MAX_DELAY:?}");
            let mut allow = Allow::parse(&service.allow, folder)?;
            warnings.append(&mut allow.warnings);
            Ok(Service {
                to,
                uids: numbers(service.uids),
                allow,
                proxy_protocol: service.proxy_protocol,
                max_delay: service.max_delay,
            })
        })?;
        let named = |(name, service): (String, _)| {
            Ok((name.parse().with_context(|| format!("[service.{name}]"))?, service))
        };
        let policy = Self {
            proxies: proxies::tables(file.forward, file.socks, folder)?,
            revocation_files: file.revocations.iter().map(|path| locate(folder, path)).collect(),
            names,
            directory,
            relay,
            router_allow,
            services: services.into_iter().map(named).collect::<Result<_>>()?,
            folder: folder.to_owned(),
            warnings,
            admin_uids: file.admin_uids.map_or_else(|| vec![0, own_uid], numbers),
            users,
            aliases,
        };
        for table in &policy.proxies {
            policy.check_proxy(table).with_context(|| format!("[{}]", table.name))?;
        }
        Ok(policy)
    }

    /// Finds the mistakes that would fail every connection.
    fn check_proxy(&self, table: &ProxyTable) -> Result<()> {
        if let Some(user) = &table.to.user {
            ensure!(self.users.contains_key(&fold(user)), "there is no [user.{user}]");
        }
        if matches!(table.kind, ProxyKind::Forward { .. }) {
            self.host(&table.to.host).map_err(|refusal| anyhow!(refusal.explanation))?;
        }
        Ok(())
    }

    pub fn keeps_authorities_of(&self, old: &Self) -> bool {
        self.names.trust.has_all_authorities_of(&old.names.trust)
    }

    pub fn has_directory(&self) -> bool {
        self.directory.is_some() || !self.names.directories.is_empty()
    }

    pub fn is_admin(&self, uid: u32) -> bool {
        self.admin_uids.contains(&uid)
    }

    pub fn is_revoked(&self, key: &Identity) -> bool {
        self.names.trust.is_revoked(key)
    }

    /// What the configuration has against a caller. A LISTEN has its own list besides.
    pub fn admits(&self, service: &ServiceName, user: Option<&Identity>) -> Result<(), ResetCode> {
        if user.is_some_and(|user| self.is_revoked(user)) {
            return Err(ResetCode::Revoked);
        }
        let is_lookup = user.is_none()
            && self.directory.is_some()
            && service.as_str() == minimalt_directory::SERVICE;
        match self.services.get(service).filter(|_| !is_lookup) {
            Some(service) if !service.allow.admits(user) => Err(ResetCode::NotAllowed),
            _ => Ok(()),
        }
    }

    /// A label that some list of keys has for this one.
    pub fn any_label(&self, user: &Identity) -> Option<&str> {
        let lists = self.services.values().map(|service| &service.allow);
        lists
            .chain(self.relay.iter().map(|relay| &relay.allow))
            .chain(&self.router_allow)
            .filter_map(|list| list.label(user))
            .min()
    }

    /// The name under which the daemon holds this user's key.
    pub fn user_name(&self, key: &Identity) -> Option<&str> {
        self.users
            .iter()
            .filter(|(_, user)| Identity::of(&user.key) == *key)
            .map(|(name, _)| &**name)
            .min()
    }

    pub fn relays_for(&self, host: &Identity) -> bool {
        !self.is_revoked(host) && self.relay.as_ref().is_some_and(|it| it.allow.admits(Some(host)))
    }

    pub fn routes_for(&self, host: &Identity) -> bool {
        !self.is_revoked(host) && self.router_allow.as_ref().is_some_and(|it| it.admits(Some(host)))
    }

    pub fn may_offer(&self, service: &ServiceName, uid: u32) -> bool {
        self.is_admin(uid)
            || self.services.get(service).is_some_and(|service| service.uids.contains(&uid))
    }

    pub fn may_accept(&self, offered_by: u32, uid: u32) -> bool {
        uid == offered_by || self.is_admin(uid)
    }

    pub fn may_call_as(&self, key: &Identity, uid: u32) -> bool {
        let holds = |user: &User| Identity::of(&user.key) == *key && user.serves(uid);
        !self.is_revoked(key) && self.users.values().any(holds)
    }

    pub fn is_alias(&self, host: &str) -> bool {
        self.aliases.contains_key(&fold(host))
    }

    /// A host, and the user that its alias names.
    pub fn host(&self, host: &str) -> Result<(Host, Option<&str>), Refusal> {
        if host.contains('@') {
            return Ok((host.parse().map_err(|error| Code::BadRequest.because(error))?, None));
        }
        if let Some(alias) = self.aliases.get(&fold(host)) {
            return Ok((alias.address.clone(), alias.user.as_deref()));
        }
        match host.parse() {
            Ok(name) if self.has_directory() => Ok((name, None)),
            _ => Err(Code::NotFound.because(format!(
                "{host:?} is no alias; add it to the configuration, use KEY@ADDRESS:PORT, or set `directory` to find certified names"
            ))),
        }
    }

    /// The hosts to keep a tunnel to, each with its user.
    pub fn warm_hosts(&self) -> impl Iterator<Item = (Host, Option<Arc<SigningKey>>)> {
        self.aliases.values().filter(|alias| alias.warm).map(|alias| {
            let user = alias.user.as_ref().map(|name| self.users[&fold(name)].key.clone());
            (alias.address.clone(), user.filter(|key| !self.is_revoked(&Identity::of(key))))
        })
    }

    pub fn user_key(&self, name: &str, uid: u32) -> Result<Arc<SigningKey>, Refusal> {
        let user = self.users.get(&fold(name));
        let user =
            user.ok_or_else(|| Code::NotFound.because(format!("the daemon has no user {name:?}")))?;
        if !user.serves(uid) {
            return Err(
                Code::Denied.because(format!("uid {uid} is not among the uids of user {name:?}"))
            );
        }
        if self.is_revoked(&Identity::of(&user.key)) {
            return Err(Code::Denied.because(format!("the key of user {name:?} is revoked")));
        }
        Ok(user.key.clone())
    }
}
