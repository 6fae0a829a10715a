//! Who may do what: services, user keys, aliases and admins.

use super::file::File;
use crate::access::Allow;
use crate::address::{HostAddress, StreamAddress};
use anyhow::{Context, Result, ensure};
use foldhash::HashMap;
use minimalt_client::{Code, Refusal};
use minimalt_proto::ServiceName;
use minimalt_sodium::SigningKey;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub struct Service {
    pub to: Option<StreamAddress>,
    pub uids: Vec<u32>,
    pub allow: Allow,
    pub proxy_protocol: bool,
}

struct User {
    key: Arc<SigningKey>,
    uids: Vec<u32>,
}

struct Alias {
    address: HostAddress,
    user: Option<String>,
}

pub struct Policy {
    pub services: HashMap<ServiceName, Service>,
    /// Where relative paths start.
    pub folder: PathBuf,
    admin_uids: Vec<u32>,
    users: HashMap<String, User>,
    aliases: HashMap<String, Alias>,
}

/// Names match whatever their letter case or trailing dot.
fn fold(name: &str) -> String {
    name.trim_end_matches('.').to_lowercase()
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
    pub(super) fn new(file: File, folder: &Path) -> Result<Self> {
        let users = by_name("user", file.user, |user| {
            Ok(User { key: Arc::new(super::read_key(&folder.join(user.key))?), uids: user.uids })
        })?;
        let aliases = by_name("host", file.host, |host| {
            if let Some(user) = &host.user {
                ensure!(users.contains_key(&fold(user)), "there is no [user.{user}]");
            }
            Ok(Alias { address: host.address.0, user: host.user })
        })?;
        let services = by_name("service", file.service, |service| {
            let to = service.to.map(|to| match to.0 {
                StreamAddress::Unix(path) => StreamAddress::Unix(folder.join(path)),
                tcp => tcp,
            });
            ensure!(
                to.is_none() || service.uids.is_empty(),
                "it has both `to` and `uids`; keep one"
            );
            ensure!(to.is_some() || !service.proxy_protocol, "`proxy_protocol` needs `to`");
            let allow = Allow::parse(&service.allow, folder)?;
            Ok(Service { to, uids: service.uids, allow, proxy_protocol: service.proxy_protocol })
        })?;
        let named = |(name, service): (String, _)| {
            Ok((name.parse().with_context(|| format!("[service.{name}]"))?, service))
        };
        Ok(Self {
            services: services.into_iter().map(named).collect::<Result<_>>()?,
            folder: folder.to_owned(),
            admin_uids: file.admin_uids.unwrap_or_else(|| vec![0, nix::unistd::geteuid().as_raw()]),
            users,
            aliases,
        })
    }

    pub fn is_admin(&self, uid: u32) -> bool {
        self.admin_uids.contains(&uid)
    }

    /// A host's address, and the user that its alias names.
    pub fn host(&self, host: &str) -> Result<(HostAddress, Option<&str>), Refusal> {
        if host.contains('@') {
            return Ok((host.parse().map_err(|error| Code::BadRequest.because(error))?, None));
        }
        let alias = self.aliases.get(&fold(host)).ok_or_else(|| {
            Code::NotFound.because(format!(
                "{host:?} is no alias; add it to the configuration, or use KEY@ADDRESS:PORT"
            ))
        })?;
        Ok((alias.address.clone(), alias.user.as_deref()))
    }

    pub fn user_key(&self, name: &str, uid: u32) -> Result<Arc<SigningKey>, Refusal> {
        let user = self.users.get(&fold(name));
        let user =
            user.ok_or_else(|| Code::NotFound.because(format!("the daemon has no user {name:?}")))?;
        if !user.uids.contains(&uid) {
            return Err(
                Code::Denied.because(format!("uid {uid} is not among the uids of user {name:?}"))
            );
        }
        Ok(user.key.clone())
    }
}
