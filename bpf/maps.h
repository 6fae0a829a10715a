/* The gate's maps, and the layouts that only the gate interprets. */
#pragma once

#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

#include "shared.h"

struct mlt_tunnel_key {
    __u64 id;
};

/* One tunnel's spent tokens. A word holds a first counter and a bit for each of 32 counters. */
struct mlt_window {
    __u64 words[WINDOW_WORDS];
};

struct mlt_clock {
    __u64 jiffies;
    __u64 time_ns;
};

/* Each way is 32 bits of time, 27 of the solution and 5 of uses. */
struct mlt_solutions {
    __u64 ways[SOLUTION_WAYS];
};

struct mlt_prefix {
    __u32 length;
    __u8 bytes[16];
};

#define ARRAY(kind, name, entries)                                                                 \
    struct {                                                                                       \
        __uint(type, kind);                                                                        \
        __uint(max_entries, entries);                                                              \
        __type(key, __u32);                                                                        \
        __type(value, struct name);                                                                \
    } name SEC(".maps")

ARRAY(BPF_MAP_TYPE_ARRAY, mlt_config, 1);
ARRAY(BPF_MAP_TYPE_ARRAY, mlt_secrets, 1);
ARRAY(BPF_MAP_TYPE_ARRAY, mlt_load, 1);
ARRAY(BPF_MAP_TYPE_ARRAY, mlt_sample, SAMPLES);
ARRAY(BPF_MAP_TYPE_PERCPU_ARRAY, mlt_stats, 1);
ARRAY(BPF_MAP_TYPE_PERCPU_ARRAY, mlt_clock, 1);
ARRAY(BPF_MAP_TYPE_PERCPU_ARRAY, mlt_delivery, MAX_DEVICES);

/* Memory-mapped, so that the Rust gate counts uses in the same table. */
struct {
    __uint(type, BPF_MAP_TYPE_ARRAY);
    __uint(map_flags, BPF_F_MMAPABLE);
    __uint(max_entries, SOLUTION_BUCKETS);
    __type(key, __u32);
    __type(value, struct mlt_solutions);
} mlt_solutions SEC(".maps");

/* By interface index. */
struct {
    __uint(type, BPF_MAP_TYPE_HASH);
    __uint(max_entries, MAX_DEVICES);
    __type(key, __u32);
    __type(value, struct mlt_device);
} mlt_devices SEC(".maps");

/* The loader sets the size. An LRU map would evict live tunnels. */
struct {
    __uint(type, BPF_MAP_TYPE_HASH);
    __uint(map_flags, BPF_F_NO_PREALLOC);
    __uint(max_entries, 1);
    __type(key, struct mlt_tunnel_key);
    __type(value, struct mlt_tunnel);
} mlt_tunnels SEC(".maps");

/* A counting filter over the keys of mlt_tunnels, with four bits for each cell. The last word is
 * the hash's multiplier. */
struct {
    __uint(type, BPF_MAP_TYPE_ARRAY);
    __uint(map_flags, BPF_F_MMAPABLE);
    __uint(max_entries, FILTER_WORDS + 1);
    __type(key, __u32);
    __type(value, __u64);
} mlt_filter SEC(".maps");

/* Separate from mlt_tunnels, whose entries the daemon overwrites when a peer moves. */
struct {
    __uint(type, BPF_MAP_TYPE_HASH);
    __uint(map_flags, BPF_F_NO_PREALLOC);
    __uint(max_entries, 1);
    __type(key, struct mlt_tunnel_key);
    __type(value, struct mlt_window);
} mlt_windows SEC(".maps");

struct {
    __uint(type, BPF_MAP_TYPE_LPM_TRIE);
    __uint(map_flags, BPF_F_NO_PREALLOC);
    __uint(max_entries, 1);
    __type(key, struct mlt_prefix);
    __type(value, __u8);
} mlt_blocked SEC(".maps");

struct {
    __uint(type, BPF_MAP_TYPE_XSKMAP);
    __uint(max_entries, MAX_DEVICES *MAX_QUEUES);
    __type(key, __u32);
    __type(value, __u32);
} mlt_xsks SEC(".maps");

static __always_inline void *entry(void *array, __u32 index) {
    return bpf_map_lookup_elem(array, &index);
}

static __always_inline __u64 *words(const struct mlt_address *address) {
    return (__u64 *)address->bytes;
}

static __always_inline int same_address(const struct mlt_address *a, const struct mlt_address *b) {
    return words(a)[1] == words(b)[1] && words(a)[0] == words(b)[0];
}
