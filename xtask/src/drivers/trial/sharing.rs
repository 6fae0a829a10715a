//! The gate beside stock xdp-filter: each joins the other, and each leaves.

use super::{Trial, count};
use anyhow::{Context, Result, ensure};
use minimalt_lab::{SERVER, wait_for};
use std::io::ErrorKind;
use std::net::TcpStream;
use std::time::Duration;

/// Nothing listens there, so the kernel refuses what the filter passes.
const FILTERED_PORT: u16 = 9;

impl Trial<'_> {
    /// The daemon runs before and after.
    pub fn share_with_filter(&mut self) -> Result<()> {
        let load = format!("xdp-filter load eth0 -f tcp\nxdp-filter port {FILTERED_PORT}");
        self.guest.run(&load)?;
        self.expect(true, true).context("the filter joined the gate")?;
        self.take_over()?;
        self.expect(true, true).context("a successor took the gate's place beside the filter")?;
        let shown = self.guest.run("sh -e /inspect")?;
        ensure!(
            shown.contains("\"puzzles_posed\""),
            "the manual's bpftool commands printed: {shown}"
        );
        self.guest.run("xdp-filter unload eth0")?;
        self.expect(true, false).context("the filter left")?;

        self.guest.run("xdp-loader unload --all eth0")?;
        self.expect(true, false).context("another tool cleared the interface")?;
        self.guest.run("kill $daemon; wait $daemon")?;
        self.expect(false, false).context("the gate left last")?;

        self.guest.run(&load)?;
        for stop in ["kill $daemon", "kill -9 $daemon"] {
            self.start_daemon("eth0")?;
            self.expect(true, true).context("the gate joined the filter")?;
            self.guest.run(&format!("{stop}; wait $daemon; true"))?;
            self.expect(false, true).with_context(|| format!("the gate left by `{stop}`"))?;
        }
        self.start_daemon("eth0")?;
        self.guest.run("kill -9 $(pidof minimalt-helper) $daemon; wait $daemon; true")?;
        self.start_daemon("eth0")?;
        self.expect(true, true).context("a gate took the place of one whose helper was killed")?;
        self.guest.run("xdp-filter unload eth0").map(drop)
    }

    fn echo_takes_gate(&mut self) -> Result<bool> {
        let before = self.status()?;
        self.echo(&self.client()?, 100_000)?;
        let after = self.status()?;
        let grew = |path| count(&after, path) > count(&before, path);
        Ok(grew("/gate/puzzles_solved") && !grew("/counters/received_udp"))
    }

    fn expect(&mut self, gate: bool, filter: bool) -> Result<()> {
        let mut listed = String::new();
        let waited = wait_for("the programs", || {
            listed = self
                .guest
                .run("xdp-loader status eth0; find /sys/fs/bpf/xdp -name '*-prog'")
                .unwrap_or_default();
            let found = ["mlt_gate", "xdpfilt", "-prog"].map(|name| listed.matches(name).count());
            found == [gate.into(), filter.into(), usize::from(gate) + usize::from(filter)]
        });
        waited.context(listed)?;
        self.wait_for_link()?;
        let call =
            || TcpStream::connect_timeout(&(SERVER, FILTERED_PORT).into(), Duration::from_secs(3));
        let is_dropped = self
            .guest
            .lab
            .client
            .enter(call)
            .is_err_and(|error| error.kind() == ErrorKind::TimedOut);
        ensure!(is_dropped == filter, "the filtered port is dropped: {is_dropped}");
        if gate {
            self.guest.run("minimalt puzzle always")?;
            // The sockets come a moment after the program. Until then the kernel's socket serves.
            let mut echoed = Ok(false);
            wait_for("packets to come through the gate", || {
                echoed = self.echo_takes_gate();
                !matches!(echoed, Ok(false))
            })?;
            echoed?;
        }
        Ok(())
    }
}
