//! The address cipher. `bpf/router/cipher.h` mirrors this.
//!
//! It is RIV (Abed, Forler, List, Lucks and Wenzel, FSE 2016) with SipHash as each function: SIV,
//! and then a third round that hides the IV. Without that round, two addresses with the same short
//! IV would show whether they are one host's.

use super::bindings::{HOST_BITS, SERIAL_BITS, mlt_address_key, mlt_purpose};
use minimalt_proto::wire::prefix::{Prefix, Suffix};
use minimalt_sodium::siphash64;
use std::net::Ipv6Addr;

const MESSAGE_BITS: u32 = HOST_BITS + 2 + SERIAL_BITS;
const TAG_LOW_BITS: u32 = 64 - MESSAGE_BITS;
const PORT_BITS: u32 = 15;
/// With a /64. Each bit less of prefix is one more.
const TAG_BITS: u32 = TAG_LOW_BITS + PORT_BITS;

fn prf(key: &[u64; 2], input: u64, bits: u32) -> u64 {
    let output = siphash64(bytemuck::cast_ref(key), &input.to_le_bytes()[..7]);
    u64::from_le_bytes(output) & ((1 << bits) - 1)
}

pub fn seal(
    key: &mlt_address_key,
    prefix: Prefix,
    host: u16,
    purpose: mlt_purpose,
    serial: u32,
) -> Suffix {
    let ([first, second, third], tag_bits) =
        (&key.rounds, TAG_BITS + 64 - u32::from(prefix.length()));
    let message = (u64::from(host) << 2 | u64::from(purpose)) << SERIAL_BITS
        | u64::from(serial % (1 << SERIAL_BITS));
    let iv = prf(first, message, tag_bits);
    let masked = message ^ prf(second, iv, MESSAGE_BITS);
    let tag = iv ^ prf(third, masked, tag_bits);
    let address = u128::from(tag >> TAG_BITS) << 64 | u128::from(tag << MESSAGE_BITS | masked);
    Suffix::of(Ipv6Addr::from_bits(address), 1 << PORT_BITS | (tag >> TAG_LOW_BITS) as u16)
}
