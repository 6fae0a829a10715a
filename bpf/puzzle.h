/* Knocks, puzzles and budgets: what decides whether a first packet may cost the daemon work. */
#pragma once

#include "parse.h"
#include "siphash.h"

/* Reading the clock costs a tenth of a puzzle, so each CPU reads it once per jiffy. */
static __always_inline __u64 coarse_now(void) {
    struct mlt_clock *clock = entry(&mlt_clock, 0);
    __u64 jiffies = bpf_jiffies64();

    if (!clock)
        return 0;
    if (clock->jiffies != jiffies)
        *clock = (struct mlt_clock){jiffies, bpf_ktime_get_boot_ns()};
    return clock->time_ns;
}

/* CPUs may race on `repaid_ns`, which at worst lets a few more packets through. */
static __always_inline int take(const struct mlt_budget *budget, __u64 *repaid_ns, __u64 now) {
    __u64 next = *repaid_ns;

    next = (next > now ? next : now) + budget->cost_ns;
    if (next > now + budget->burst_ns)
        return 0;
    *repaid_ns = next;
    return 1;
}

/* Neither this nor a solution covers the client's key. The ID is its hash, which the daemon checks
 * before any key agreement, so hashing it again here would add nothing. */
static __always_inline int knocks(const struct mlt_secrets *secrets,
                                  const struct first_header *header) {
    struct siphash hash = sip_start(secrets->knock);

    sip_add(&hash, header->id);
    /* The nonce's low five bytes, the version and the key slot. */
    __u64 tail = header->nonce >> 24 | (header->parameters & 0xffff) << 40;
    return sip_finish(&hash, tail, 15) == header->knock;
}

static __always_inline __u8 first_owner(const struct mlt_secrets *secrets, __u64 id, __u8 workers) {
    if (workers <= 1)
        return 0;
    struct siphash hash = sip_start(secrets->owner);
    sip_add(&hash, id);
    return sip_finish(&hash, 0, 8) % workers;
}

/* The one solution that this sender can have for this difficulty and time. */
static __always_inline void solution_for(const struct mlt_secrets *secrets,
                                         const struct datagram *in,
                                         const struct first_header *header, __u8 bits, __u32 time,
                                         __u64 out[2]) {
    struct siphash hash = sip_start_wide(secrets->puzzle[time >> PUZZLE_KEY_PERIOD_BITS & 1]);
    __u64 tail = bpf_ntohs(in->udp->source) | (__u64)bits << 16;

    sip_add(&hash, bpf_be64_to_cpu(header->id) & ID_MASK);
    if (in->is_ipv6) {
        sip_add(&hash, words(&in->source)[0]);
        sip_add(&hash, words(&in->source)[1]);
        tail = time | tail << 32;
    } else {
        sip_add(&hash, words(&in->source)[1] >> 32 | (__u64)time << 32);
    }
    sip_finish_wide(&hash, tail, in->is_ipv6 ? 31 : 19, out);
}

/* The way that holds this solution, else the first free one. A live entry is never evicted, since
 * its solution could then be used again. */
static __always_inline __u64 *find_way(struct mlt_solutions *bucket, __u64 unused, __u32 now_ms,
                                       __u64 *held) {
    __u64 *free_way = NULL;

    /* Unrolled, it takes half of the 512 bytes of stack. */
#pragma nounroll
    for (int i = SOLUTION_WAYS - 1; i >= 0; i--) {
        __u64 way = *(volatile __u64 *)&bucket->ways[i];
        /* Signed, since another CPU may have read the clock later than this one. */
        __s32 age = now_ms - (__u32)(way >> 32);

        if ((way & ~SOLUTION_PACKETS) == unused) {
            *held = way;
            return &bucket->ways[i];
        }
        if (way == 0 || age > SOLUTION_LIFETIME_MS || age < -SOLUTION_LIFETIME_MS) {
            *held = way;
            free_way = &bucket->ways[i];
        }
    }
    return free_way;
}

/* Counts uses of a verified solution, by its high half, and returns the count. That is 0 if it was
 * spent, or another CPU changed the way meanwhile. Global, so that it is verified only once. */
__noinline __u64 spend(__u64 high, __be32 time, __u32 now_ms, __u64 more) {
    struct mlt_solutions *bucket = entry(&mlt_solutions, high % SOLUTION_BUCKETS);
    __u64 unused = (__u64)bpf_ntohl(time) << 32 | (high >> 32 & ~SOLUTION_PACKETS), held = 0;
    __u64 *way = bucket ? find_way(bucket, unused, now_ms, &held) : NULL;
    __u64 uses = (held & ~SOLUTION_PACKETS) == unused ? held & SOLUTION_PACKETS : 0;

    if (!way || uses == SOLUTION_PACKETS)
        return 0;
    uses = uses + more < SOLUTION_PACKETS ? uses + more : SOLUTION_PACKETS;
    return __sync_val_compare_and_swap(way, held, unused + uses) == held ? uses : 0;
}

/* Whether the solution is right and fresh. It may still be used up. */
static __always_inline int solves(const struct mlt_secrets *secrets, const struct datagram *in,
                                  const struct first_header *header, __u32 now_ms) {
    __u32 time = bpf_ntohl(header->time);
    __u64 expected[2];

    if (now_ms + CLOCK_SKEW_MS - time > SOLUTION_LIFETIME_MS + CLOCK_SKEW_MS)
        return 0;
    solution_for(secrets, in, header, header->bits, time, expected);
    return !((expected[0] ^ header->solution[0]) | (expected[1] ^ header->solution[1]));
}

static __always_inline int pose(struct xdp_md *ctx, const struct mlt_secrets *secrets,
                                const struct datagram *in, const struct first_header *header,
                                __u8 bits, __u32 now_ms) {
    __u64 id = bpf_be64_to_cpu(header->id) & ID_MASK;
    struct puzzle_packet puzzle = {
        .id = bpf_cpu_to_be64(id | (__u64)KIND_PUZZLE << ID_BITS),
        .time = bpf_htonl(now_ms),
        .bits = bits,
    };

    solution_for(secrets, in, header, bits, now_ms, puzzle.masked);
    struct siphash hash = sip_start(puzzle.masked);
    puzzle.digest = sip_finish(&hash, 0, 0);
    puzzle.masked[0] &= ~0ULL << (bits < MAX_PUZZLE_BITS ? bits : MAX_PUZZLE_BITS);
    return reply(ctx, in, &puzzle);
}
