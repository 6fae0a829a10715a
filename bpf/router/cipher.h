/* The address cipher, as in userspace/xdp/src/router/cipher.rs: RIV over SipHash. */
#pragma once

#include <bpf/bpf_endian.h>

#include "../siphash.h"
#include "maps.h"

#define MESSAGE_BITS (HOST_BITS + 2 + SERIAL_BITS)
#define MESSAGE_MASK ((1ULL << MESSAGE_BITS) - 1)
#define SERIAL_MASK ((1U << SERIAL_BITS) - 1)
/* The tag fills the rest of the address's second half, the port, and then the first half. */
#define TAG_LOW_BITS (64 - MESSAGE_BITS)
#define PORT_BITS 15
#define PORT_MARK (1U << PORT_BITS)
#define TAG_BITS (TAG_LOW_BITS + PORT_BITS)

/* Seven bytes fit in SipHash's last block, which saves a quarter of its rounds. */
static __always_inline __u64 prf(const __u64 key[2], __u64 input) {
    struct siphash hash = sip_start(key);

    return sip_finish(&hash, input, 7);
}

static __always_inline __u64 tag_mask(const struct mlt_site *site) {
    return site->subnet_mask << TAG_BITS | ((1ULL << TAG_BITS) - 1);
}

static __always_inline void seal(const struct mlt_site *site, const struct mlt_site_keys *keys,
                                 __u64 host, enum mlt_purpose purpose, __u32 serial,
                                 struct mlt_endpoint *out) {
    const struct mlt_address_key *key = &keys->keys[keys->newest & 1];
    __u64 message = (host << 2 | purpose) << SERIAL_BITS | (serial & SERIAL_MASK);
    __u64 iv = prf(key->rounds[0], message) & tag_mask(site);
    __u64 masked = message ^ (prf(key->rounds[1], iv) & MESSAGE_MASK);
    __u64 tag = iv ^ (prf(key->rounds[2], masked) & tag_mask(site));

    halves(out->address)[0] = bpf_cpu_to_be64(site->network | tag >> TAG_BITS);
    halves(out->address)[1] = bpf_cpu_to_be64(tag << MESSAGE_BITS | masked);
    out->port = bpf_htons((__u16)(PORT_MARK | tag >> TAG_LOW_BITS));
}

static __always_inline int open_under(const struct mlt_address_key *key, __u64 mask, __u64 tag,
                                      __u64 masked, __u64 *message) {
    __u64 iv = tag ^ (prf(key->rounds[2], masked) & mask);

    *message = masked ^ (prf(key->rounds[1], iv) & MESSAGE_MASK);
    return (prf(key->rounds[0], *message) & mask) == iv;
}

/* Both keys are tried, since a bit that named one would tell idle hosts from busy ones. */
static __always_inline int open_address(const struct mlt_site *site,
                                        const struct mlt_site_keys *keys,
                                        const struct mlt_endpoint *in, __u64 *message) {
    __u64 first = bpf_be64_to_cpu(halves(in->address)[0]);
    __u64 second = bpf_be64_to_cpu(halves(in->address)[1]);
    __u64 port = bpf_ntohs(in->port), mask = tag_mask(site), masked = second & MESSAGE_MASK;
    __u64 tag = (first & site->subnet_mask) << TAG_BITS | (port & ~PORT_MARK) << TAG_LOW_BITS |
                second >> MESSAGE_BITS;

    return port & PORT_MARK &&
           (open_under(&keys->keys[keys->newest & 1], mask, tag, masked, message) ||
            open_under(&keys->keys[~keys->newest & 1], mask, tag, masked, message));
}

static __always_inline __u32 host_of(__u64 message) {
    return message >> (SERIAL_BITS + 2);
}

static __always_inline enum mlt_purpose purpose_of(__u64 message) {
    return message >> SERIAL_BITS & 3;
}
