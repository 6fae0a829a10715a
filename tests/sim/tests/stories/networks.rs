//! Bad networks, where the outcome depends on exact times.

use crate::*;
use minimalt_proto::Config;
use minimalt_proto::wire::boxing::Version;
use minimalt_sim::Conditions;

fn slow_link() -> Conditions {
    Conditions { delay: ms(5), rate: Some(40_000_000), ..Conditions::default() }
}

/// A transfer in both directions that needs at least eight seconds.
fn long_transfer(config: Config) -> (Sim, FlowId) {
    let mut sim = Sim::with(config);
    sim.network.conditions = slow_link();
    let flow = sim.start(Plan::sized(40 << 20, 40 << 20));
    sim.run_for(seconds(1));
    (sim, flow)
}

#[test]
fn tunnels_open_through_30_percent_loss() {
    let config = Config { connect_timeout: seconds(50), ..Config::default() };
    for seed in 0..10 {
        let mut sim = Sim::new(seed, config.clone(), config.clone(), &Version::ALL);
        sim.network.conditions = Conditions { loss: 0.3, ..slow_link() };
        let plan = Plan { own_tunnel: true, ..Plan::sized(100_000, 100_000) };
        let flows = [(); 20].map(|()| sim.start(plan));
        flows.into_iter().for_each(|flow| expect_clean(&mut sim, flow));
        assert_eq!(sim.server.endpoint.counters().connections_opened, 20);
    }
}

#[test]
fn transfer_survives_a_ten_second_outage_that_outlasts_its_keys() {
    let (rekey_interval, ephemeral_interval) = (seconds(2), seconds(2));
    let (mut sim, flow) =
        long_transfer(Config { rekey_interval, ephemeral_interval, ..Config::default() });
    sim.network.conditions = Conditions::outage();
    sim.run_for(seconds(10));
    assert_eq!((tunnel(&sim.client).id, tunnel(&sim.server).id), (None, None));
    sim.network.conditions = slow_link();
    expect_clean(&mut sim, flow);
}

#[test]
fn transfer_survives_an_address_change_every_second() {
    let (mut sim, flow) = long_transfer(Config::default());
    for _ in 0..6 {
        sim.move_client(false);
        sim.run_for(seconds(1));
        assert_eq!(tunnel(&sim.server).peer, sim.client.address);
    }
    assert_eq!((sim.flows[flow].outcome, sim.client.endpoint.counters().moves), (None, 6));
    expect_clean(&mut sim, flow);
}
