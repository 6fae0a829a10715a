//! One-time tokens.

use super::*;
use minimalt_proto::wire::prefix::Prefix;
use minimalt_proto::wire::token::{TOKEN_LEN, TokenContent, TunnelIndex};

impl Gates {
    fn claim_index(&self, worker: u8) -> TunnelIndex {
        self.configure(|settings| settings.one_time_ids = true);
        let mut table = self.steering.table(worker).unwrap();
        let index = table.new_tunnel_index();
        assert!(table.claim(index.gate_key(), self.peer));
        index
    }

    /// A packet under a token that the daemon would issue now.
    fn by_token(&self, index: TunnelIndex, counter: u32, len: usize) -> Vec<u8> {
        let keys = self.steering.table(0).unwrap().token_keys().unwrap();
        [
            &keys.newest().seal(TokenContent { tunnel: index, counter }).0[..],
            &vec![0; len - TOKEN_LEN],
        ]
        .concat()
    }
}

#[test]
fn table_of_tokens() {
    in_both_families(|gates| {
        let (one, two) = (gates.claim_index(1), gates.claim_index(3));
        for (index, counter, len, verdict, worker) in [
            (one, 0, 33, Steered, Some(1)),
            (two, 0, 1452, Steered, Some(3)),
            (one, 0, 100, DroppedTokenSpent, None),
            (one, 1, 32, DroppedMalformed, None),
            (TunnelIndex(99), 1, 100, DroppedUnknown, None),
            // Out of order within the window, and then behind it.
            (one, 1023, 100, Steered, Some(1)),
            (one, 1, 100, Steered, Some(1)),
            (one, 1024, 100, Steered, Some(1)),
            (one, 2, 100, DroppedTokenSpent, None),
            (one, 1024, 100, DroppedTokenSpent, None),
            (one, 32, 100, Steered, Some(1)),
            // The counter wraps.
            (two, 0x6000_0000, 100, Steered, Some(3)),
            (two, 0xc000_0000, 100, Steered, Some(3)),
            (two, 1, 100, Steered, Some(3)),
            (two, 0xc000_0001, 100, DroppedTokenSpent, None),
        ] {
            let decision = worker.map_or(Decision::Drop, known);
            let packet = gates.by_token(index, counter, len);
            assert_eq!(gates.ask(gates.peer, &packet), (verdict, decision), "{counter}");
        }
        let packet = gates.by_token(one, 2000, 100);
        for bit in 2..8 * TOKEN_LEN {
            let mut altered = packet.clone();
            altered[bit / 8] ^= 0x80 >> (bit % 8);
            gates.expect(gates.peer, &altered, DroppedTokenForged);
        }
        gates.configure(|settings| settings.one_time_ids = false);
        gates.expect(gates.peer, &packet, DroppedMalformed);
    });
}

#[test]
fn only_the_peer_spends_a_token_and_it_stays_spent_when_the_peer_moves() {
    in_both_families(|gates| {
        let (index, mut table) = (gates.claim_index(0), gates.steering.table(0).unwrap());
        let [first, second, third] = [0, 1, 2].map(|counter| gates.by_token(index, counter, 100));
        for counter in [SteeredStray, SteeredStray, DroppedStray] {
            gates.expect(gates.other, &first, counter);
        }
        gates.expect(gates.peer, &first, Steered);
        table.update(index.gate_key(), gates.other, false);
        table.settle();
        gates.expect(gates.peer, &first, DroppedTokenSpent);
        gates.expect(gates.other, &first, DroppedTokenSpent);
        gates.expect(gates.other, &second, Steered);

        let merged = udp_frame(gates.other, gates.us, &gates.by_token(index, 9, 2900));
        for counter in [PassedMerged, DroppedTokenSpent] {
            assert_eq!(verdict(gates.run_xdp(&merged).0), counter);
        }
        gates.steering.set_blocked(&[gates.other.ip().into()], true).unwrap();
        gates.expect(gates.other, &third, DroppedBlocked);
        table.release(index.gate_key());
        table.settle();
        gates.expect(gates.peer, &third, DroppedUnknown);
    });
}

#[test]
fn token_outlives_one_new_key_and_a_full_map_of_indexes_keeps_no_half_claim() {
    in_both_families(|gates| {
        let (index, _) = (gates.claim_index(0), gates.claim_index(0));
        for round in 0..3 {
            let packets = [0, 1].map(|counter| gates.by_token(index, 2 * round + counter, 100));
            for (packet, counter) in packets.iter().zip([Steered, DroppedTokenForged]) {
                gates.steering.rotate_token_keys().unwrap();
                gates.expect(gates.peer, packet, counter);
            }
            gates.steering.rotate_token_keys().unwrap();
        }
        let mut table = gates.steering.table(0).unwrap();
        assert!(!table.claim(table.new_tunnel_index().gate_key(), gates.peer));
        table.settle();
        assert_eq!(gates.steering.tunnel_ids(), 2);
    });
}

#[test]
fn any_address_and_port_of_a_peers_prefix_spends_a_token() {
    in_both_families(|gates| {
        let (index, mut table) = (gates.claim_index(0), gates.steering.table(0).unwrap());
        for (length, within, beyond) in
            [(48, "1:ffff::9", "0:ffff::9"), (64, "1:0:ffff::", "1:1::")]
        {
            let prefix = Prefix::new("2001:db8:1::".parse().unwrap(), length).unwrap();
            table.update_prefix(index.gate_key(), prefix);
            table.settle();
            let packet = gates.by_token(index, length.into(), 100);
            if gates.us.is_ipv4() {
                gates.expect(gates.peer, &packet, SteeredStray);
                continue;
            }
            let [within, beyond] =
                [within, beyond].map(|rest| format!("[2001:db8:{rest}]:40000").parse().unwrap());
            gates.expect(beyond, &packet, SteeredStray);
            gates.expect(within, &packet, Steered);
            gates.expect(within, &packet, DroppedTokenSpent);
        }
    });
}
