//! `capture`.

use anyhow::{Context, Result};
use minimalt_api::ApiCommand;
use minimalt_client::Client;
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use tokio::io::AsyncReadExt;

const FILE_HEADER: usize = 24;
const PACKET_HEADER: usize = 16;

pub async fn run(client: &Client, file: &Path, count: Option<u64>) -> Result<()> {
    let (_, mut stream) = client.begin(&ApiCommand::Capture).await?;
    let mut out: Box<dyn Write> = match file.to_str() {
        Some("-") => Box::new(io::stdout()),
        _ => Box::new(
            File::create_new(file).with_context(|| format!("cannot create {}", file.display()))?,
        ),
    };
    let mut record = vec![0; FILE_HEADER];
    stream.read_exact(&mut record).await?;
    eprintln!("capturing");
    let mut written = 0;
    loop {
        // One write for each packet, so that an interrupt leaves a whole file.
        out.write_all(&record).and_then(|()| out.flush()).context("cannot write the capture")?;
        if Some(written) == count {
            return Ok(());
        }
        record.resize(PACKET_HEADER, 0);
        stream.read_exact(&mut record).await.context("the daemon has gone")?;
        let len = u16::from_le_bytes([record[8], record[9]]);
        record.resize(PACKET_HEADER + usize::from(len), 0);
        stream.read_exact(&mut record[PACKET_HEADER..]).await.context("the daemon has gone")?;
        written += 1;
    }
}
