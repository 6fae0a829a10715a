use anyhow::Result;
use std::io::{self, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

/// A service on a Unix socket that sends back what it gets, and counts its callers.
pub struct Echo {
    path: PathBuf,
    callers: Arc<AtomicU64>,
    stopped: Arc<AtomicBool>,
}

fn echo(mut stream: UnixStream) -> io::Result<()> {
    let mut buffer = vec![0; 65_536];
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
        let service = Self { path, callers: Arc::default(), stopped: Arc::default() };
        let (callers, stopped) = (service.callers.clone(), service.stopped.clone());
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten().take_while(|_| !stopped.load(SeqCst)) {
                callers.fetch_add(1, SeqCst);
                std::thread::spawn(|| echo(stream));
            }
        });
        Ok(service)
    }

    /// The table that offers it to anyone as `echo`.
    pub fn config(&self) -> String {
        format!("[service.echo]\nto = 'unix:{}'\nallow = ['anyone']\n", self.path.display())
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
