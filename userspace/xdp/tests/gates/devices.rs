//! What the XDP gate does that depends on its device, and what it shares with the Rust gate.

use super::*;

fn tagged(frame: &[u8], vlan: u16) -> Vec<u8> {
    [&frame[..12], &[0x81, 0], &vlan.to_be_bytes(), &frame[12..]].concat()
}

#[test]
fn each_gate_takes_the_others_puzzles_and_a_solution_is_spent_once_across_both() {
    in_both_families(|gates| {
        gates.configure(|settings| settings.puzzle_mode = PuzzleMode::Always);
        let key = new_key();
        let packet = first_packet(&KNOCK, key, 0, Some(gates.solve(key)));
        let frame = udp_frame(gates.peer, gates.us, &packet);
        for _ in 0..40 {
            gates.run_xdp(&frame);
            gates.steering.gate().decide(0, now(), gates.peer, &packet);
        }
        let [xdp, rust] = gates.steering.stats_by_gate();
        assert_eq!([xdp[PuzzlesSolved], rust[PuzzlesSolved]], [2, 1]);
        assert_eq!([xdp[AdmittedFollower], rust[AdmittedFollower]], [14, 14]);
    });
}

#[test]
fn device_that_cannot_send_leaves_puzzles_to_the_daemon_within_a_budget() {
    on_device(DeviceSettings { daemon_sends_puzzles: true, ..Default::default() }, |gates| {
        // The budget is for each CPU.
        minimalt_lab::pin_thread(0);
        gates.configure(|settings| {
            (settings.puzzle_mode, settings.daemon_puzzle_budget) = (PuzzleMode::Always, only(2));
        });
        let frame = udp_frame(gates.peer, gates.us, &first_packet(&KNOCK, new_key(), 0, None));
        for _ in 0..2 {
            let (counted, run) = gates.run_xdp(&frame);
            assert_eq!((verdict(counted), run.action), (PuzzlesPosed, XdpAction::Redirect));
            assert_eq!(Mark::from_byte(run.frame[1]), Some(Mark::Puzzle));
        }
        let (counted, run) = gates.run_xdp(&frame);
        assert_eq!((verdict(counted), run.action), (DroppedPuzzleBudget, XdpAction::Drop));
    });
}

#[test]
fn puzzle_keeps_the_vlan_tag_and_other_vlans_are_left_alone() {
    on_device(DeviceSettings { vlans: vec![100], ..Default::default() }, |gates| {
        gates.configure(|settings| settings.puzzle_mode = PuzzleMode::Always);
        let frame = udp_frame(gates.peer, gates.us, &first_packet(&KNOCK, new_key(), 0, None));
        let (_, TestRun { action, frame: mut reply, .. }) = gates.run_xdp(&tagged(&frame, 100));
        assert_eq!(action, XdpAction::Transmit);
        assert!(reply.drain(12..16).eq([0x81, 0, 0, 100]));
        assert!(
            Puzzle::from_packet(&gates.read_reply(gates.peer, &frame, &reply)).solve().is_some()
        );

        let (counted, run) = gates.run_xdp(&tagged(&frame, 101));
        assert_eq!((verdict(counted), run.action), (Passed, XdpAction::Pass));
    });
}

#[test]
fn jumbo_packet_is_steered_only_where_the_sockets_take_it() {
    for (takes_multi_buffer, max_packet, counter) in
        [(true, 8973, Steered), (true, 8000, PassedMerged), (false, 8973, PassedMerged)]
    {
        on_device(
            DeviceSettings { takes_multi_buffer, max_packet, ..Default::default() },
            |gates| {
                let ask = |id| {
                    let packet = shaped_packet(Kind::ToServer, id, 8952);
                    verdict(gates.run_xdp(&udp_frame(gates.peer, gates.us, &packet)).0)
                };
                assert_eq!(ask(gates.claim(Role::Server, 1)), counter);
                assert_eq!(ask(TunnelId::from_bits(7)), DroppedUnknown);
            },
        );
    }
}
