//! The protocol core in virtual time. The simulator checks the promises throughout each story.

mod addresses;
mod congestion;
mod datagrams;
mod directory;
mod hostile;
mod networks;
mod opening;
mod paths;
mod post_quantum;
mod rekeying;
mod restarts;
mod seeds;
mod silence;
mod tokens;
mod transport;

use minimalt_proto::{Config, PostQuantum, TunnelInfo};
use minimalt_sim::{FlowId, Host, Outcome, Plan, Sim};
use std::time::Duration;

const RTT: Duration = ms(20);

const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// For stories that count rekeys, or that speak under a tunnel's first keys.
fn classical() -> Config {
    Config { post_quantum: PostQuantum::Off, ..Config::default() }
}

fn tunnel(host: &Host) -> TunnelInfo {
    host.endpoint.tunnels().next().expect("a tunnel is open")
}

/// A connection that has had its answer, and stays open this long.
fn hold_open(sim: &mut Sim, linger: Duration) -> FlowId {
    let flow = sim.start(Plan { linger, ..Plan::exchange() });
    assert!(sim.run_until(seconds(10), |sim| sim.flows[flow].answered.is_some()));
    sim.run_for(2 * RTT);
    flow
}

#[track_caller]
fn expect_clean(sim: &mut Sim, flow: FlowId) {
    assert_eq!(sim.finish(flow).outcome, Some(Outcome::Clean));
}
