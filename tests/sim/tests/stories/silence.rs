//! A peer that goes silent may be dead or asleep.

use crate::*;
use minimalt_proto::Time;

#[test]
fn peer_whose_port_is_closed_is_given_up_in_a_minute_and_a_half_even_if_idle() {
    for server_dies in [false, true] {
        let mut sim = Sim::pair();
        hold_open(&mut sim, seconds(3000));
        let dead = if server_dies { &mut sim.server } else { &mut sim.client };
        (dead.port_is_closed, dead.asleep_until) = (true, Time::NEVER);
        let left = |sim: &Sim| {
            let living = if server_dies { &sim.client } else { &sim.server };
            living.endpoint.connection_count()
        };
        assert!(!sim.run_until(seconds(55), |sim| left(sim) == 0));
        assert!(sim.run_until(seconds(35), |sim| left(sim) == 0));
    }
}

#[test]
fn sleeping_client_outlives_the_refusals_of_a_nat_that_has_forgotten_it() {
    let mut sim = Sim::pair();
    let flow = hold_open(&mut sim, seconds(3000));
    sim.client.asleep_until = sim.now() + seconds(1800);
    sim.run_for(seconds(30));
    sim.client.port_is_closed = true;
    sim.run_for(seconds(1769));
    sim.client.port_is_closed = false;
    expect_clean(&mut sim, flow);
}

#[test]
fn forged_refusal_does_nothing_to_a_peer_that_is_heard_again() {
    let mut sim = Sim::pair();
    let flow = hold_open(&mut sim, seconds(3000));
    sim.server.endpoint.on_ports_closed(&[sim.client.address].into_iter().collect());
    sim.run_for(seconds(21));
    sim.client.asleep_until = sim.now() + seconds(600);
    expect_clean(&mut sim, flow);
}
