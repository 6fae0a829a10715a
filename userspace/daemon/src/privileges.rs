//! Each process gives up the capabilities that it no longer needs.

use anyhow::{Context, Result};
use caps::{CapSet, Capability, CapsHashSet};
use nix::sys::prctl;
use nix::unistd::{User, geteuid, initgroups, setresgid, setresuid};
use std::ffi::CString;

/// For the daemon, once the gate is loaded and the ports are bound.
pub fn drop_all(run_as: Option<&User>) -> Result<()> {
    clear_bounding_set()?;
    if let Some(User { name, uid, gid, .. }) = run_as.filter(|user| user.uid != geteuid()) {
        prctl::set_keepcaps(true)?;
        let account = CString::new(name.as_str())?;
        (initgroups(&account, *gid).and_then(|()| setresgid(*gid, *gid, *gid)))
            .and_then(|()| setresuid(*uid, *uid, *uid))
            .with_context(|| {
                format!("run_as: cannot become {name}\n  fix: start the daemon as root")
            })?;
        // Changing uid has reset it.
        prctl::set_dumpable(false)?;
    }
    // Secrets are locked as tunnels come. Root goes on reading the files and sockets that it could.
    let mut wanted = CapsHashSet::from([Capability::CAP_IPC_LOCK]);
    wanted.extend(geteuid().is_root().then_some(Capability::CAP_DAC_OVERRIDE));
    keep_only(&wanted)
}

/// For the helper. Only CAP_SYS_ADMIN can open the other programs of a dispatcher.
pub fn keep_for_attaching(shares: bool) -> Result<()> {
    use Capability::{
        CAP_BPF, CAP_DAC_OVERRIDE, CAP_NET_ADMIN, CAP_NET_RAW, CAP_PERFMON, CAP_SYS_ADMIN,
    };
    clear_bounding_set()?;
    let mut wanted = CapsHashSet::from([CAP_BPF, CAP_NET_ADMIN, CAP_NET_RAW]);
    if shares {
        wanted.extend([CAP_DAC_OVERRIDE, CAP_PERFMON, CAP_SYS_ADMIN]);
    }
    keep_only(&wanted)
}

fn clear_bounding_set() -> Result<()> {
    if caps::has_cap(None, CapSet::Effective, Capability::CAP_SETPCAP)? {
        // Those that this kernel lacks cannot be dropped, and need not be.
        caps::all().into_iter().for_each(|cap| drop(caps::drop(None, CapSet::Bounding, cap)));
    }
    Ok(())
}

fn keep_only(wanted: &CapsHashSet) -> Result<()> {
    let kept = wanted & &caps::read(None, CapSet::Permitted)?;
    caps::clear(None, CapSet::Ambient)?;
    caps::clear(None, CapSet::Inheritable)?;
    caps::set(None, CapSet::Effective, &kept)?;
    caps::set(None, CapSet::Permitted, &kept)?;
    Ok(prctl::set_no_new_privs()?)
}
