//! A service that counts uploads and answers requests for bytes. A request is a count, in 8 bytes.

use anyhow::Result;
use minimalt_lab::Namespace;
use minimalt_workload::{BLOCK, server};
use socket2::{SockAddr, Socket};
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// As a request, all that follows is an upload. As a length, a transfer that is cut off.
pub(super) const ENDLESS: u64 = 1 << 40;
pub(super) const UPLOAD: u64 = u64::MAX;

pub(super) struct Service {
    listener: Socket,
    uploaded: Arc<AtomicU64>,
}

pub(super) fn send(mut socket: &Socket, len: u64) -> io::Result<()> {
    let block = vec![0; BLOCK.min(len as usize)];
    (0..len)
        .step_by(BLOCK)
        .try_for_each(|at| socket.write_all(&block[..BLOCK.min((len - at) as usize)]))
}

fn answer(mut socket: &Socket, uploaded: &AtomicU64) -> io::Result<()> {
    let mut request = [0; 8];
    loop {
        socket.read_exact(&mut request)?;
        match u64::from_be_bytes(request) {
            UPLOAD => break,
            len => send(socket, len)?,
        }
    }
    let mut block = vec![0; BLOCK];
    while let len @ 1.. = socket.read(&mut block)? {
        uploaded.fetch_add(len as u64, Relaxed);
    }
    Ok(())
}

impl Service {
    pub fn start(namespace: &Namespace, address: &SockAddr) -> Result<Self> {
        let listener = namespace.enter(|| server::listen(address))?;
        listener.set_nonblocking(false)?;
        let service = Self { listener: listener.try_clone()?, uploaded: Arc::default() };
        let uploaded = service.uploaded.clone();
        std::thread::spawn(move || {
            while let Ok((socket, _)) = listener.accept() {
                let uploaded = uploaded.clone();
                std::thread::spawn(move || answer(&socket, &uploaded));
            }
        });
        Ok(service)
    }

    pub fn uploaded(&self) -> u64 {
        self.uploaded.load(Relaxed)
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        let _ = self.listener.shutdown(Shutdown::Both);
    }
}
