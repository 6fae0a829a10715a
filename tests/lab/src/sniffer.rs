//! Records the start of each frame on a link, in both directions.

use crate::Namespace;
use anyhow::Result;
use nix::sys::socket::{MsgFlags, setsockopt, sockopt};
use socket2::SockFilter;
use std::io::Read;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::Duration;

const BPF_RETURN: u16 = 6;
const QUIET: Duration = Duration::from_millis(50);

pub struct Sniffer {
    shared: Arc<(AtomicBool, AtomicUsize)>,
    thread: Option<JoinHandle<Vec<Vec<u8>>>>,
}

impl Sniffer {
    /// Enough for an ICMPv6 error, with the headers that it quotes.
    const KEPT: usize = 128;
    const MAX_FRAMES: usize = 4_000_000;

    pub fn start(namespace: &Namespace, link: &str) -> Result<Self> {
        let (socket, shared) =
            (namespace.frame_socket(link)?, Arc::<(AtomicBool, AtomicUsize)>::default());
        let keep =
            |len: usize| socket.attach_filter(&[SockFilter::new(BPF_RETURN, 0, 0, len as u32)]);
        // Until it was bound, it heard the namespace's other links too.
        keep(0)?;
        while socket
            .recv_with_flags(&mut [MaybeUninit::uninit()], MsgFlags::MSG_DONTWAIT.bits())
            .is_ok()
        {}
        keep(Self::KEPT)?;
        socket.set_read_timeout(Some(QUIET))?;
        setsockopt(&socket, sockopt::RcvBufForce, &(256 << 20))?;
        let own = shared.clone();
        let thread = std::thread::spawn(move || {
            let ((is_stopping, count), mut frames, mut buffer) =
                (&*own, Vec::new(), [0; Self::KEPT]);
            while frames.len() < Self::MAX_FRAMES {
                match (&socket).read(&mut buffer) {
                    Ok(len) => frames.push(buffer[..len].to_vec()),
                    Err(_) if is_stopping.load(Relaxed) => break,
                    Err(_) => {}
                }
                count.store(frames.len(), Relaxed);
            }
            frames
        });
        Ok(Self { shared, thread: Some(thread) })
    }

    pub fn count(&self) -> usize {
        self.shared.1.load(Relaxed)
    }

    /// Waits for a moment of quiet.
    pub fn stop(mut self) -> Vec<Vec<u8>> {
        let thread = self.thread.take().expect("it runs until now");
        drop(self);
        thread.join().expect("it does not panic")
    }
}

impl Drop for Sniffer {
    fn drop(&mut self) {
        self.shared.0.store(true, Relaxed);
    }
}
