/* SipHash-2-4, a word at a time. The gate's tests compare it with libsodium's. */
#pragma once

#include <linux/types.h>
#include <bpf/bpf_helpers.h>

struct siphash {
    __u64 v0, v1, v2, v3;
};

static __always_inline __u64 rotate(__u64 word, int by) {
    return word << by | word >> (64 - by);
}

static __always_inline void sip_two_rounds(struct siphash *s) {
#pragma unroll
    for (int round = 0; round < 2; round++) {
        s->v0 += s->v1;
        s->v2 += s->v3;
        s->v1 = rotate(s->v1, 13) ^ s->v0;
        s->v3 = rotate(s->v3, 16) ^ s->v2;
        s->v0 = rotate(s->v0, 32) + s->v3;
        s->v2 += s->v1;
        s->v1 = rotate(s->v1, 17) ^ s->v2;
        s->v3 = rotate(s->v3, 21) ^ s->v0;
        s->v2 = rotate(s->v2, 32);
    }
}

static __always_inline struct siphash sip_start(const __u64 key[2]) {
    return (struct siphash){key[0] ^ 0x736f6d6570736575, key[1] ^ 0x646f72616e646f6d,
                            key[0] ^ 0x6c7967656e657261, key[1] ^ 0x7465646279746573};
}

static __always_inline struct siphash sip_start_wide(const __u64 key[2]) {
    struct siphash s = sip_start(key);
    s.v1 ^= 0xee;
    return s;
}

static __always_inline void sip_add(struct siphash *s, __u64 word) {
    s->v3 ^= word;
    sip_two_rounds(s);
    s->v0 ^= word;
}

static __always_inline __u64 sip_squeeze(struct siphash *s) {
    sip_two_rounds(s);
    sip_two_rounds(s);
    return s->v0 ^ s->v1 ^ s->v2 ^ s->v3;
}

/* `tail` holds the last bytes of the input, those that fill no word. */
static __always_inline __u64 sip_finish(struct siphash *s, __u64 tail, __u64 length) {
    sip_add(s, tail | length << 56);
    s->v2 ^= 0xff;
    return sip_squeeze(s);
}

static __always_inline void sip_finish_wide(struct siphash *s, __u64 tail, __u64 length,
                                            __u64 out[2]) {
    sip_add(s, tail | length << 56);
    s->v2 ^= 0xee;
    out[0] = sip_squeeze(s);
    s->v1 ^= 0xdd;
    out[1] = sip_squeeze(s);
}
