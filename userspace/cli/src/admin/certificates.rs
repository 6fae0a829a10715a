//! `ca` and `cert`.

use crate::commands::print;
use anyhow::{Context, Result, bail, ensure};
use minimalt_daemon::config::{public_key, read_pem, read_revocations};
use minimalt_directory::authority::{self, DAY};
use minimalt_directory::{Certificate, Date, Distrust, Name, RevocationList, Trust};
use minimalt_proto::Identity;
use minimalt_runtime::{keyfile, text};
use minimalt_sodium::SigningKey;
use std::fs;
use std::path::{Path, PathBuf};

const KEY_FILE: &str = "ca.key";
const LIST_FILE: &str = "revocations";
const ROOT_FILE: &str = "ca.pem";

#[derive(clap::Subcommand)]
pub enum Ca {
    /// Make a CA in a folder; hosts trust it through DIR/ca.pem
    Init { dir: PathBuf },
    /// Print a certificate file for a host
    Sign {
        dir: PathBuf,
        name: Name,
        /// The host's public key
        #[arg(value_name = "PUBKEY")]
        key: String,
        #[arg(long, value_name = "N", default_value_t = 365, value_parser = clap::value_parser!(u64).range(1..=3650))]
        days: u64,
    },
    /// Add a host's or a user's key to the signed list DIR/revocations
    Revoke {
        dir: PathBuf,
        /// The public key
        key: String,
    },
}

fn host_key(text: &str) -> Result<Identity> {
    let key = public_key(text.trim()).context("PUBKEY is what `minimalt pubkey` prints")?;
    ensure!(key.is_valid(), "PUBKEY is not a valid public key; check it for typing errors");
    Ok(key)
}

impl Ca {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Init { dir } => init(&dir),
            Self::Sign { dir, name, key, days } => sign(&dir, name, host_key(&key)?, days),
            Self::Revoke { dir, key } => revoke(&dir, host_key(&key)?),
        }
    }
}

fn init(dir: &Path) -> Result<()> {
    let root = dir.join(ROOT_FILE);
    ensure!(!root.exists(), "{} exists, and a CA is never overwritten", root.display());
    fs::create_dir_all(dir).with_context(|| format!("cannot create {}", dir.display()))?;
    let key = keyfile::create(&dir.join(KEY_FILE))?;
    fs::write(&root, authority::root(&key, Date::now())?)
        .with_context(|| format!("cannot write {}", root.display()))?;
    print(root.display())
}

fn read_key(dir: &Path) -> Result<SigningKey> {
    let path = dir.join(KEY_FILE);
    ensure!(
        path.exists(),
        "there is no {}\n  fix: run `minimalt ca init {}`",
        path.display(),
        dir.display()
    );
    let key = keyfile::read(&path)?;
    keyfile::check_private(&path).map(|()| key)
}

fn revoke(dir: &Path, revoked: Identity) -> Result<()> {
    let (key, path) = (read_key(dir)?, dir.join(LIST_FILE));
    // Two at once would give two lists the same number.
    let folder = fs::File::open(dir)?;
    folder.lock().with_context(|| format!("cannot lock {}", dir.display()))?;
    let old = read_revocations(&path)?;
    if let Some(old) = &old {
        ensure!(old.authority() == Identity::of(&key), "{} is another CA's", path.display());
    }
    let (number, mut keys) = old.map(|old| (old.number(), old.keys().clone())).unwrap_or_default();
    if !keys.insert(revoked) {
        return print(format!("{}, list {number}, has that key already", path.display()));
    }
    let list = RevocationList::sign(&key, number + 1, Date::now(), keys)?;
    text::replace(&path, &list.to_text())?;
    print(format!(
        "{} is now list {}; revoked keys: {}",
        path.display(),
        list.number(),
        list.keys().len()
    ))
}

fn sign(dir: &Path, name: Name, identity: Identity, days: u64) -> Result<()> {
    let (key, path, now) = (read_key(dir)?, dir.join(KEY_FILE), Date::now());
    let certificate = authority::sign(&key, name, identity, now, Date(now.0 + days * DAY))?;
    let (mut trust, root) = (Trust::default(), dir.join(ROOT_FILE));
    (trust.add_authorities(&read_pem(&root, "x509")?))
        .and_then(|()| Ok(trust.check(&certificate, now)?))
        .with_context(|| format!("{} does not go with {}", root.display(), path.display()))?;
    print(certificate.to_text())
}

pub fn cert(key: &str, name: Option<Name>, chain: &Path, leaf_key: &Path) -> Result<()> {
    let (chain, leaf_key) = (read_pem(chain, "x509")?, read_pem(leaf_key, "pkey")?);
    let certificate = Certificate::from_chain(host_key(key)?, name, &chain, &leaf_key)?;
    // This is judged before the issuer is.
    if let Err(refusal @ Distrust::LeafIsCa) = Trust::default().check(&certificate, Date::now()) {
        bail!("nobody would accept the chain: {refusal}");
    }
    if certificate.not_after < Date::now() {
        eprintln!("warning: the chain expired at {}", certificate.not_after);
    }
    print(certificate.to_text())
}
