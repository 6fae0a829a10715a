//! Reads text files as people really save them, and writes them whole.

use anyhow::{Context, Result, bail, ensure};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use std::fs::{File, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

#[derive(Debug, thiserror::Error)]
#[error("it is UTF-16 or binary; save it as UTF-8 text")]
pub struct Binary;

/// Without a byte-order mark, and with plain newlines. The buffer is never moved, so a caller that
/// wipes the result leaves no copy.
pub fn read(path: &Path, max_len: u64) -> Result<String> {
    let name = path.display();
    // Opening a pipe would otherwise wait for a writer.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
    let file = file.with_context(|| format!("cannot open {name}"))?;
    fcntl(&file, FcntlArg::F_SETFL(OFlag::empty()))?;
    let is_pipe = file.metadata()?.file_type().is_fifo();
    let size = file.metadata()?.len().min(max_len);
    let mut bytes = Vec::with_capacity(size as usize + 64);
    file.take(max_len + 1)
        .read_to_end(&mut bytes)
        .with_context(|| format!("cannot read {name}"))?;
    ensure!(
        !is_pipe || !bytes.is_empty(),
        "{name} is a pipe that nothing writes to\n  fix: name a plain file"
    );
    ensure!(bytes.len() as u64 <= max_len, "{name} is larger than the limit of {max_len} bytes");
    normalise(bytes).with_context(|| format!("cannot read {name}"))
}

/// Writes a file that anyone may read. A crash leaves either its old contents or the new.
pub fn replace(path: &Path, contents: &str) -> Result<()> {
    let write = || {
        let folder = std::path::absolute(path)?.with_file_name("");
        let new = tempfile::Builder::new().suffix(".new").tempfile_in(&folder);
        // Without the random name, so that the same fault reads the same each time.
        let mut new = new.map_err(|error| error.kind())?;
        new.write_all(contents.as_bytes())?;
        new.as_file().set_permissions(Permissions::from_mode(0o644))?;
        new.as_file().sync_all()?;
        new.persist(path)?;
        File::open(folder)?.sync_all()
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

pub fn normalise(mut bytes: Vec<u8>) -> Result<String> {
    if bytes.starts_with(&[0xff, 0xfe]) || bytes.starts_with(&[0xfe, 0xff]) || bytes.contains(&0) {
        bail!(Binary);
    }
    if bytes.starts_with(b"\xef\xbb\xbf") {
        bytes.drain(..3);
    }
    let mut after_return = false;
    bytes.retain_mut(|byte| {
        let ends_pair = std::mem::replace(&mut after_return, *byte == b'\r') && *byte == b'\n';
        if after_return {
            *byte = b'\n';
        }
        !ends_pair
    });
    String::from_utf8(bytes).map_err(|error| {
        let before = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        let line = 1 + before.iter().filter(|byte| **byte == b'\n').count();
        anyhow::anyhow!("line {line} is not UTF-8; save the file as UTF-8 text")
    })
}

/// The trimmed lines that are not blank, with their numbers. Where files were joined, a line may
/// start with a byte-order mark.
pub fn lines_with_comments(text: &str) -> impl Iterator<Item = (usize, &str)> {
    (1..)
        .zip(text.lines().map(|line| line.trim_start_matches('\u{feff}').trim()))
        .filter(|(_, line)| !line.is_empty())
}

pub fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    lines_with_comments(text).filter(|(_, line)| !line.starts_with('#'))
}
