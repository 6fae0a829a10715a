//! A take-over in the middle of a connection.

use super::{Trial, count};
use anyhow::{Context, Result, ensure};
use minimalt_lab::wait_for;
use std::io::{BufRead, BufReader, Read, Write};

impl Trial<'_> {
    /// The successor must end up with the same gate and sockets, on the same queues.
    pub fn take_over(&mut self) -> Result<()> {
        let (client, before) = (self.client()?, self.status()?);
        let mut stream = client.api(format!("CONNECT {} echo\n", self.host()))?;
        BufReader::new(&stream).skip_until(b'\n')?;
        let mut echo = || {
            let (sent, mut back) = (fastrand::u128(..).to_le_bytes(), [0; 16]);
            stream.write_all(&sent).and_then(|()| stream.read_exact(&mut back))?;
            ensure!(back == sent, "other bytes came back");
            Ok(())
        };
        echo()?;
        self.guest.run(
            "old=$daemon; minimalt daemon --take-over --config /config >> /log 2>&1 & daemon=$!
             while kill -0 $old 2> /dev/null && kill -0 $daemon; do sleep 0.2; done; kill -0 $daemon",
        )?;
        echo().context("the connection after a take-over")?;
        let is_same = |now: serde_json::Value| now["interfaces"] == before["interfaces"];
        wait_for("the successor's gate", || self.status().is_ok_and(is_same))?;
        self.wait_for_link()?;
        let taken = self.status()?;
        echo().context("the connection through the successor's gate")?;
        self.echo(&self.client()?, super::CLIENT_BYTES).context("a new client of the successor")?;
        let after = self.status()?;
        let grew = |path| count(&after, path) > count(&taken, path);
        ensure!(after["pid"] != before["pid"], "the old daemon still answers");
        ensure!(before["xdp"].is_null() || grew("/counters/received_xdp"), "AF_XDP got nothing");
        Ok(())
    }
}
