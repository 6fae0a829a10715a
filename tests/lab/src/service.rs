use anyhow::Result;
use std::io::{self, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

/// A service on a Unix socket that sends back what it gets, and counts its callers.
pub struct Echo {
    path: PathBuf,
    callers: Arc<AtomicU64>,
    first_bytes: Arc<FirstBytes>,
    stopped: Arc<AtomicBool>,
}

type FirstBytes = Mutex<Vec<Vec<u8>>>;

const KEPT_BYTES: usize = 32;

fn echo(mut stream: UnixStream, first_bytes: &FirstBytes) -> io::Result<()> {
    let mut buffer = vec![0; 65_536];
    let len = stream.read(&mut buffer)?;
    first_bytes.lock().expect("no holder panics").push(buffer[..len.min(KEPT_BYTES)].into());
    stream.write_all(&buffer[..len])?;
    loop {
        match stream.read(&mut buffer)? {
            0 => return Ok(()),
            len => stream.write_all(&buffer[..len])?,
        }
    }
}

impl Echo {
    pub fn start(path: PathBuf) -> Result<Self> {
        let listener = UnixListener::bind(&path)?;
        let (callers, first_bytes, stopped) = Default::default();
        let service = Self { path, callers, first_bytes, stopped };
        let first_bytes = service.first_bytes.clone();
        let (callers, stopped) = (service.callers.clone(), service.stopped.clone());
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten().take_while(|_| !stopped.load(SeqCst)) {
                callers.fetch_add(1, SeqCst);
                let first_bytes = first_bytes.clone();
                std::thread::spawn(move || echo(stream, &first_bytes));
            }
        });
        Ok(service)
    }

    /// The table that offers it to anyone as `echo`.
    pub fn config(&self) -> String {
        format!("[service.echo]\nto = 'unix:{}'\nallow = ['anyone']\n", self.path.display())
    }

    /// How each caller began.
    pub fn first_bytes(&self) -> Vec<Vec<u8>> {
        self.first_bytes.lock().expect("no holder panics").clone()
    }

    pub fn callers(&self) -> u64 {
        self.callers.load(SeqCst)
    }
}

impl Drop for Echo {
    fn drop(&mut self) {
        self.stopped.store(true, SeqCst);
        let _ = UnixStream::connect(&self.path);
    }
}
