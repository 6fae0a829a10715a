/* One-time tokens, as in userspace/proto/src/wire/token.rs: SIV over SipHash. */
#pragma once

#include "parse.h"
#include "siphash.h"

/* Set in the map key of a tunnel index, and in no key of an ID. */
#define TUNNEL_INDEX_KEYS (1ULL << 62)

static __always_inline __u64 keyed(const __u64 key[2], __u64 word) {
    struct siphash hash = sip_start(key);

    sip_add(&hash, word);
    return sip_finish(&hash, 0, 8);
}

/* The message is a tunnel index in its high half and a counter in its low. */
static __always_inline int open_under(const struct mlt_token_key *key, const struct token *token,
                                      __u64 *message) {
    __u64 tag = bpf_be64_to_cpu(token->tag);

    *message = bpf_be64_to_cpu(token->masked) ^ keyed(key->mask, tag);
    return (keyed(key->tag, *message) | TOKEN_MARK) == tag;
}

static __always_inline int open_token(const struct mlt_secrets *secrets, const struct token *token,
                                      __u64 *message) {
    __u64 newest = secrets->newest_token_key;

    return open_under(&secrets->tokens[newest & 1], token, message) ||
           open_under(&secrets->tokens[~newest & 1], token, message);
}

/* The window's word with this counter spent, or 0 if it is spent or too old. Counters wrap. */
static __always_inline __u64 spend_token(__u64 word, __u32 counter) {
    __u32 first = counter & ~31U;
    __u64 bit = 1ULL << (counter & 31);
    __s32 ahead = first - (__u32)(word >> 32);

    if (ahead > 0)
        return (__u64)first << 32 | bit;
    return ahead == 0 && !(word & bit) ? word | bit : 0;
}
