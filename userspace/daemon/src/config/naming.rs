//! The keys about certified names: this host's own, whom it trusts, and its part as a directory.

use super::access::{KeyFile, Warning};
use super::file::{File, Role};
use super::locate;
use anyhow::{Context, Result, anyhow, ensure};
use minimalt_directory::server::Roles;
use minimalt_directory::server::dns::{Publisher, Resolver};
use minimalt_directory::{Certificate, MAX_ADDRESSES, RevocationList, Settings, Trust};
use minimalt_proto::Identity;
use minimalt_runtime::{keyfile, text};
use std::path::Path;

pub const MAX_PEM_FILE: u64 = 4 << 20;
const MAX_DIRECTORIES: usize = 16;
const MAX_RELAYS: usize = 4;

/// `tool` is the openssl command for what the file should hold.
pub fn read_pem(path: &Path, tool: &str) -> Result<String> {
    text::read(path, MAX_PEM_FILE).map_err(|error| match error.downcast_ref::<text::Binary>() {
        Some(_) => anyhow!(
            "{error:#}\n  fix: if it is DER, convert it: openssl {tool} -inform der -in {}",
            path.display()
        ),
        None => error,
    })
}

/// `None` if the file is not there, as it is until the CA first revokes a key.
pub fn read_revocations(path: &Path) -> Result<Option<RevocationList>> {
    if !path.try_exists().with_context(|| format!("cannot open {}", path.display()))? {
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
        ensure!(folder.is_none_or(Path::exists), "the folder of {} does not exist", path.display());
        return Ok(None);
    }
    let contents = text::read(path, RevocationList::MAX_FILE)?;
    let list = RevocationList::from_lines(text::lines(&contents));
    list.map(Some).with_context(|| format!("cannot use {}", path.display()))
}

fn read_certificate(file: &File, path: &Path, own: Option<Identity>) -> Result<Certificate> {
    let name = path.display();
    let certificate = Certificate::from_text(&text::read(path, MAX_PEM_FILE)?)
        .with_context(|| format!("{name} is not a certificate file"))?;
    let own = own.context("`certificate` needs `key`")?;
    ensure!(
        certificate.identity == own,
        "{name} certifies the key {}, and this host's is {own}\n  fix: issue one for this host's key",
        certificate.identity
    );
    if let Some(wanted) = &file.name {
        ensure!(
            certificate.name == wanted.0,
            "{name} is for {}, not {}",
            certificate.name,
            wanted.0
        );
    }
    Ok(certificate)
}

fn read_trust(file: &File, folder: &Path, warnings: &mut Vec<Warning>) -> Result<Trust> {
    let mut trust = Trust::default();
    for path in file.trust.iter().map(|path| locate(folder, path)) {
        (trust.add_authorities(&read_pem(&path, "x509")?))
            .with_context(|| format!("cannot trust {}", path.display()))?;
    }
    if let Some(path) = &file.revoked {
        let list = KeyFile::read(&locate(folder, path))?;
        trust.revoked.extend(list.entries.into_iter().map(|(key, _)| key).chain(list.strays));
        warnings.extend(list.warnings);
    }
    Ok(trust)
}

fn read_publisher(file: &File, folder: &Path) -> Result<Option<Publisher>> {
    let Some(update) = &file.dns.update else { return Ok(None) };
    ensure!(file.has_role(Role::Names), "[dns.update] needs \"names\" in `roles`");
    let path = locate(folder, &update.key);
    ensure!(
        path.exists(),
        "[dns.update]: `key` names no file; it takes the name of a TSIG key file"
    );
    keyfile::check_private(&path)?;
    let publisher =
        Publisher::new(update.server.0.0, update.zone.0.clone(), &text::read(&path, MAX_PEM_FILE)?);
    publisher.map(Some).with_context(|| format!("cannot use {}", path.display()))
}

/// `None` for a host that is no directory. Either role takes registrations, and answers for them.
pub(super) fn roles(file: &File, folder: &Path) -> Result<Option<Roles>> {
    let servers: Option<Vec<_>> =
        file.dns.resolvers.as_ref().map(|list| list.iter().map(|server| server.0.0).collect());
    let resolves =
        file.has_role(Role::Directory) && servers.as_ref().is_none_or(|list| !list.is_empty());
    let resolver = resolves.then(|| Resolver::new(servers.unwrap_or_default()));
    let roles = Roles { resolver, publisher: read_publisher(file, folder)? };
    Ok(file.is_directory().then_some(roles))
}

pub(super) fn settings(
    file: &File,
    folder: &Path,
    own: Option<Identity>,
    warnings: &mut Vec<Warning>,
) -> Result<Settings> {
    let certificate =
        file.certificate.as_ref().map(|path| read_certificate(file, &locate(folder, path), own));
    let names = Settings {
        certificate: certificate.transpose()?,
        advertise: file.advertise.iter().map(|place| place.0.0.clone()).collect(),
        relays: file.relay.iter().map(|host| host.0.clone()).collect(),
        trust: read_trust(file, folder, warnings)?,
        directories: file.directory.iter().map(|host| host.0.clone()).collect(),
        register_interval: file.register_interval,
    };
    ensure!(
        names.certificate.is_some() || file.name.is_none(),
        "`name` needs `certificate`\n  fix: make one with `minimalt ca sign`"
    );
    ensure!(
        names.certificate.is_none() || file.is_directory() || !file.directory.is_empty(),
        "a certificate needs a directory to register at\n  fix: set `directory`, or `roles`"
    );
    ensure!(
        names.trust.has_authorities() || !file.is_directory(),
        "a directory checks what registers, so `roles` needs `trust`"
    );
    ensure!(
        names.directories.len() <= MAX_DIRECTORIES,
        "`directory` lists at most {MAX_DIRECTORIES}"
    );
    ensure!(names.advertise.len() <= MAX_ADDRESSES, "`advertise` lists at most {MAX_ADDRESSES}");
    ensure!(names.relays.len() <= MAX_RELAYS, "`relay` lists at most {MAX_RELAYS}");
    ensure!(
        own.is_some() || (names.relays.is_empty() && names.advertise.is_empty()),
        "`relay` and `advertise` are for a host that others call, so they need `key`\n  fix: a caller needs neither; it uses the address that the host's `status` prints"
    );
    Ok(names)
}
