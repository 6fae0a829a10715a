//! `connections`.

use super::status::size;
use super::{print, table};
use anyhow::{Result, bail};
use minimalt_api::ApiCommand;
use minimalt_api::status::{Connection, Connections};
use minimalt_client::{Client, Code, Error};

/// `--json` has all of a longer one.
const MAX_LABEL: usize = 60;
const HEADING: [&str; 9] =
    ["WAY", "SERVICE", "USER", "LABEL", "PEER", "PATH", "AGE", "SENT", "RECEIVED"];

fn age(milliseconds: u64) -> String {
    match milliseconds / 1000 {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m{}s", seconds / 60, seconds % 60),
        seconds @ ..86_400 => format!("{}h{}m", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{}d{}h", seconds / 86_400, seconds / 3600 % 24),
    }
}

/// Without what would move the cursor, or turn the rest of the line around.
fn printable(label: &str) -> String {
    let is_plain = |one: char| matches!(one, '"' | '\'' | '\\') || one.escape_debug().len() == 1;
    label.chars().take(MAX_LABEL).map(|one| if is_plain(one) { one } else { ' ' }).collect()
}

fn row(one: Connection) -> [String; 9] {
    let text = |field: Option<String>| field.unwrap_or("-".into());
    [
        one.direction,
        one.service,
        text(one.user),
        text(one.label.as_deref().map(printable)),
        text(one.peer),
        text(one.path),
        age(one.age_ms),
        size(one.bytes_sent),
        size(one.bytes_received),
    ]
}

pub async fn connections(client: &Client, json: bool) -> Result<()> {
    let (_, text) = match client.command(&ApiCommand::Connections).await {
        Err(Error::Refused(refusal)) if refusal.code == Code::BadRequest => {
            bail!(
                "the running daemon is too old to list its connections\n  fix: restart it with this binary"
            )
        }
        answer => answer?,
    };
    if json {
        return print(text.trim_end());
    }
    let Connections { connections, .. } = serde_json::from_str(&text)?;
    print(table(HEADING, connections.into_iter().map(row)))
}
