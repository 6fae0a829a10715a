//! Traffic whose every byte is checked, and which runs until it is told to stop.

use super::*;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

#[derive(Default)]
pub struct Load {
    is_over: AtomicBool,
    bytes: AtomicU64,
    calls: AtomicU64,
}

struct StopOnDrop<'a>(&'a Load);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.is_over.store(true, SeqCst);
    }
}

impl Load {
    /// Keeps a window of random bytes going through an echo.
    fn stream(&self, mut stream: &UnixStream) {
        let (mut rng, mut sent, mut back) = (fastrand::Rng::new(), [0; 30_000], [0; 30_000]);
        while !self.is_over.load(SeqCst) {
            rng.fill(&mut sent);
            stream.write_all(&sent).and_then(|()| stream.read_exact(&mut back)).unwrap();
            assert!(sent == back, "the bytes differ");
            self.bytes.fetch_add(sent.len() as u64, SeqCst);
        }
        stream.shutdown(Shutdown::Write).unwrap();
        assert_eq!(read_rest(stream), b"");
    }

    /// Runs `work` beside streams on `open`, and a caller that keeps making new connections.
    pub fn during<T>(
        open: &[UnixStream],
        call: impl Fn(u64) + Sync,
        work: impl FnOnce(&Self) -> T,
    ) -> (T, u64) {
        let load = Self::default();
        let result = std::thread::scope(|scope| {
            let _stop = StopOnDrop(&load);
            open.iter().for_each(|stream| drop(scope.spawn(|| load.stream(stream))));
            scope.spawn(|| {
                while !load.is_over.load(SeqCst) {
                    call(load.calls.load(SeqCst));
                    load.calls.fetch_add(1, SeqCst);
                }
            });
            work(&load)
        });
        (result, load.calls.into_inner())
    }

    pub fn wait_for_progress(&self) {
        let counts = || [&self.bytes, &self.calls].map(|count| count.load(SeqCst));
        let before = counts();
        wait_for("traffic", || counts().iter().zip(before).all(|(now, then)| *now > then)).unwrap();
    }
}

/// One exchange on a connection of its own. Every fourth has a tunnel of its own too.
pub fn call_once(socket: &std::path::Path, host: &str, number: u64) -> Result<(), String> {
    let tunnel = if number.is_multiple_of(4) { "own" } else { "shared" };
    let (mut answer, request) = (String::new(), format!("request {number}"));
    let called = UnixStream::connect(socket).and_then(|mut stream| {
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.write_all(format!("CONNECT {host} echo tunnel={tunnel}\n{request}").as_bytes())?;
        stream.shutdown(Shutdown::Write)?;
        stream.read_to_string(&mut answer)
    });
    match answer.split_once('\n') {
        Some((line, rest)) if called.is_ok() && line.starts_with("OK") && rest == request => Ok(()),
        _ => Err(format!("{called:?}: {answer}")),
    }
}
