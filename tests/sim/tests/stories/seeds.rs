use minimalt_sim::scenario;

#[test]
fn promises_hold_for_two_thousand_seeds() {
    (0..2000).try_for_each(scenario::check).unwrap();
}

#[test]
fn a_seed_repeats_byte_for_byte() {
    for seed in 0..20 {
        assert!(scenario::run(seed).network.capture == scenario::run(seed).network.capture);
    }
}

#[test]
fn answer_is_read_by_a_client_that_slept_through_the_end_of_its_last_tunnel() {
    scenario::check(8197).unwrap();
}

#[test]
fn record_with_an_inflated_round_trip_is_replaced_after_a_restart() {
    minimalt_sim::scenario::check(976_202).unwrap();
}
