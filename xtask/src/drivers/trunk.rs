//! Carries frames between a link of the lab and a guest's NIC, and can tag them as a switch's trunk
//! port does. The host's kernel then needs no VLAN support.

use anyhow::Result;
use minimalt_lab::Namespace;
use std::io::Read;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

pub const VLAN: u8 = 100;
const TAG: [u8; 4] = [0x81, 0, 0, VLAN];
/// The tag follows the two MAC addresses.
const TAG_AT: usize = 12;
const STOP_CHECK: Duration = Duration::from_millis(100);

#[derive(Default)]
struct State {
    tagged: AtomicBool,
    stopped: AtomicBool,
}

pub struct Trunk(Arc<State>);

impl Trunk {
    /// QEMU's datagram backend sends to `own`, and listens on `guest`.
    pub fn start(namespace: &Namespace, link: &str, own: &Path, guest: PathBuf) -> Result<Self> {
        let (wire, qemu) = (namespace.frame_socket(link)?, UnixDatagram::bind(own)?);
        wire.set_read_timeout(Some(STOP_CHECK))?;
        qemu.set_read_timeout(Some(STOP_CHECK))?;
        qemu.set_write_timeout(Some(STOP_CHECK))?;
        let state = Arc::<State>::default();

        let (shared, mut from, to) = (state.clone(), wire.try_clone()?, qemu.try_clone()?);
        std::thread::spawn(move || {
            let mut buffer = vec![0; 65_536];
            while !shared.stopped.load(Relaxed) {
                let Ok(len @ TAG_AT..) = from.read(&mut buffer) else { continue };
                let tag = if shared.tagged.load(Relaxed) { &TAG[..] } else { &[] };
                let _ =
                    to.send_to(&[&buffer[..TAG_AT], tag, &buffer[TAG_AT..len]].concat(), &guest);
            }
        });
        let shared = state.clone();
        std::thread::spawn(move || {
            let mut buffer = vec![0; 65_536];
            while !shared.stopped.load(Relaxed) {
                let Ok(len @ TAG_AT..) = qemu.recv(&mut buffer) else { continue };
                let tag = if shared.tagged.load(Relaxed) { &TAG[..] } else { &[] };
                // A frame without the tag is on another VLAN, and does not reach the client.
                if let Some(rest) = buffer[TAG_AT..len].strip_prefix(tag) {
                    let _ = wire.send(&[&buffer[..TAG_AT], rest].concat());
                }
            }
        });
        Ok(Self(state))
    }

    pub fn set_tagged(&self, tagged: bool) {
        self.0.tagged.store(tagged, Relaxed);
    }
}

impl Drop for Trunk {
    fn drop(&mut self) {
        self.0.stopped.store(true, Relaxed);
    }
}
