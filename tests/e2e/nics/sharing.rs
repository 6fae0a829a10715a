//! Some kernels refuse the extension programs that a dispatcher needs, so `cargo xtask drivers` runs
//! the gate beside xdp-filter in its guests. This is what must hold on any kernel.

use crate::gate::attached_program;
use crate::support::*;
use minimalt_lab::{Daemon, Datapath, Echo, wait_for};

#[test]
fn gate_is_in_a_dispatcher_or_says_why_not_and_a_kill_leaves_nothing_attached() {
    let with_bpffs = r#"env -u LIBXDP_BPFFS unshare --mount sh -ec 'mount -t bpf bpf /sys/fs/bpf; exec "$0" "$@"'"#;
    for (prefix, share, reason) in [
        ("", true, "no BPF file system"),
        (with_bpffs, false, "xdp.share is false"),
        (with_bpffs, true, "the kernel does not load"),
    ] {
        let lab = direct();
        let echo = Echo::start(lab.path("echo.sock")).unwrap();
        let xdp = Datapath::Xdp.config().replace("{ ", &format!("{{ share = {share}, "));
        let mut server =
            Daemon::server(&lab, wrapped_binary(&lab, prefix), &(xdp + &echo.config())).unwrap();
        let xdp = server.status()["xdp"].clone();
        match xdp["alone_reason"].as_str() {
            Some(given) => assert!(xdp["shared"] == false && given.contains(reason), "{xdp}"),
            None => assert!(xdp["shared"] == true && share && prefix == with_bpffs, "{xdp}"),
        }
        check_echo(&Daemon::client(&lab, BINARY, "").unwrap(), &server.host(), "");
        assert_eq!(server.count("counters/received_udp"), 0);
        server.process.kill();
        wait_for("the gate to go", || attached_program(&lab.server).is_none()).unwrap();
    }
}
