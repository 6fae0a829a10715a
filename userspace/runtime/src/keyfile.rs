//! Secret key files: one line, the format's name and the Ed25519 seed in base32.

use crate::text;
use anyhow::{Context, Result, bail, ensure};
use data_encoding::BASE32_NOPAD;
use minimalt_proto::Identity;
use minimalt_sodium::{Secret, SigningKey, wipe};
use std::fs::{self, OpenOptions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

const FAMILY: &str = "minimalt-secret-key-v";
const FORMAT: &str = "minimalt-secret-key-v0";
const SEED_LEN: usize = 52;
const MAX_FILE: u64 = 4096;

pub fn looks_secret(text: &str) -> bool {
    text.get(..FAMILY.len()).is_some_and(|start| start.eq_ignore_ascii_case(FAMILY))
}

/// A new key that is in no file.
pub fn generate() -> SigningKey {
    SigningKey::from_seed(Secret::random())
}

/// Makes the file if there is none. Fails if others can read it.
pub fn read_or_create(path: impl AsRef<Path>) -> Result<SigningKey> {
    let path = path.as_ref();
    if path.exists() { read_private(path) } else { create(path) }
}

/// Fails if others can read it.
pub fn read_private(path: impl AsRef<Path>) -> Result<SigningKey> {
    let key = read(path.as_ref())?;
    check_private(path.as_ref()).map(|()| key)
}

pub fn create(path: &Path) -> Result<SigningKey> {
    let name = path.display();
    let mut file = match OpenOptions::new().write(true).create_new(true).mode(0o600).open(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            bail!(
                "{name} exists, and a key is never overwritten\n  fix: choose another name, or remove it"
            )
        }
        opened => opened.with_context(|| format!("cannot create {name}"))?,
    };
    let key = generate();
    let mut seed = [b'\n'; SEED_LEN + 1];
    BASE32_NOPAD.encode_mut(key.seed().expose(), &mut seed[..SEED_LEN]);
    seed.make_ascii_lowercase();
    let written = write!(file, "{FORMAT} ")
        .and_then(|()| file.write_all(&seed))
        .and_then(|()| file.sync_all());
    wipe(&mut seed);
    written
        .inspect_err(|_| drop(fs::remove_file(path)))
        .with_context(|| format!("cannot write {name}"))?;
    Ok(key)
}

pub fn read(path: &Path) -> Result<SigningKey> {
    let contents = text::read(path, MAX_FILE)?;
    let key = parse(&contents).with_context(|| format!("{} is not a secret key", path.display()));
    let mut buffer = contents.into_bytes();
    buffer.resize(buffer.capacity(), 0);
    wipe(&mut buffer);
    key
}

pub fn check_private(path: &Path) -> Result<()> {
    let (name, mode) = (path.display(), fs::metadata(path)?.permissions().mode() & 0o777);
    // systemd opens a credential to the service's account by an ACL, which shows as the group's bits.
    let own_credentials =
        std::env::var_os("CREDENTIALS_DIRECTORY").filter(|folder| !folder.is_empty());
    let is_credential = path.starts_with("/run/credentials")
        || own_credentials.is_some_and(|folder| {
            std::path::absolute(path).is_ok_and(|path| path.starts_with(folder))
        });
    ensure!(
        mode & if is_credential { 0o037 } else { 0o077 } == 0,
        "others can read the secret key {name} (mode {mode:o})\n  fix: chmod 600 {name}"
    );
    Ok(())
}

pub fn parse(contents: &str) -> Result<SigningKey> {
    let words: Vec<_> =
        text::lines(contents).flat_map(|(_, line)| line.split_whitespace()).collect();
    let seed = match words[..] {
        [] => bail!("it is empty\n  fix: make one with `minimalt keygen FILE`"),
        [format, seed] if format.eq_ignore_ascii_case(FORMAT) => seed,
        [format, ..] if format.eq_ignore_ascii_case(FORMAT) => {
            bail!("it must hold exactly one key")
        }
        [format, ..] if looks_secret(format) => bail!("a newer minimalt wrote it\n  fix: upgrade"),
        [first, ..] if first.parse::<Identity>().is_ok() => {
            bail!("it holds a public key\n  fix: name the file that `minimalt keygen` wrote")
        }
        _ => bail!("it does not start with {FORMAT}\n  fix: make one with `minimalt keygen FILE`"),
    };
    let mut upper: [u8; SEED_LEN] =
        seed.as_bytes().try_into().ok().context("its key is cut short or too long")?;
    upper.make_ascii_uppercase();
    let mut secret = Secret::zeroed();
    let decoded = BASE32_NOPAD.decode_mut(&upper, secret.expose_mut());
    wipe(&mut upper);
    ensure!(decoded.is_ok(), "its key is not base32");
    Ok(SigningKey::from_seed(secret))
}
