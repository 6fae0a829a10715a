//! The log. A thread of its own writes it, so that a reader that stalls holds up nothing else.

use std::io::{self, Write};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::{Duration, Instant};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

const MAX_WAITING_LINES: usize = 4096;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

static QUEUE: OnceLock<SyncSender<Vec<u8>>> = OnceLock::new();
static WAITING: AtomicU64 = AtomicU64::new(0);
static DROPPED: AtomicU64 = AtomicU64::new(0);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LogFormat {
    Text,
    Json,
}

/// It is given one whole line at a time.
struct Lines;

impl Write for Lines {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let Some(queue) = QUEUE.get() else { return io::stderr().write(line) };
        WAITING.fetch_add(1, SeqCst);
        if queue.try_send(line.into()).is_err() {
            WAITING.fetch_sub(1, SeqCst);
            DROPPED.fetch_add(1, SeqCst);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Lines are written at once, until [`write_in_background`].
pub fn init(format: LogFormat) {
    let level = std::env::var("MINIMALT_LOG").ok().and_then(|level| level.parse().ok());
    let filter = Targets::new().with_target("minimalt", level.unwrap_or(LevelFilter::INFO));
    let layer = tracing_subscriber::fmt::layer()
        .with_writer(|| Lines)
        .with_target(false)
        .with_ansi(false)
        .log_internal_errors(false);
    let layer = match format {
        LogFormat::Text => layer.boxed(),
        LogFormat::Json => layer.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry().with(layer).with(filter).init();
}

/// The thread has the caller's capabilities, so call this after they are dropped.
pub fn write_in_background() -> io::Result<()> {
    let (queue, lines) = sync_channel::<Vec<u8>>(MAX_WAITING_LINES);
    std::thread::Builder::new().name("log".into()).spawn(move || {
        for line in lines {
            let _ = io::stderr().write_all(&line);
            WAITING.fetch_sub(1, SeqCst);
        }
    })?;
    QUEUE.get_or_init(|| queue);
    Ok(())
}

/// Waits a moment for what has been logged to be written.
pub fn flush() {
    let started = Instant::now();
    while WAITING.load(SeqCst) > 0 && started.elapsed() < FLUSH_TIMEOUT {
        std::thread::sleep(Duration::from_millis(1));
    }
}

pub fn dropped_lines() -> u64 {
    DROPPED.load(SeqCst)
}
