/* What the gate shares with the daemon. userspace/datapath/src/maps.rs mirrors each struct. */
#pragma once

#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

#define MAX_ADDRESSES 16
#define MAX_DEVICES 32
#define MAX_QUEUES 256
#define VLAN_IDS 4096
#define SOLUTION_BUCKETS 32768
#define SOLUTION_WAYS 8
#define SAMPLES 256
#define WINDOW_WORDS 32
#define FILTER_CELL_BITS 20
#define FILTER_WORDS ((1 << FILTER_CELL_BITS) / 16)

/* IPv6, or IPv4 in its mapped form. */
struct mlt_address {
    __u8 bytes[16];
} __attribute__((aligned(8)));

struct mlt_budget {
    __u64 cost_ns;
    __u64 burst_ns;
};

enum mlt_puzzle_mode { PUZZLE_AUTO, PUZZLE_ALWAYS, PUZZLE_NEVER };

struct mlt_config {
    __u16 port;
    __u8 serving;
    __u8 puzzle_mode;
    __u8 puzzle_bits;
    __u8 blocking;
    __u8 address_count;
    __u8 workers;
    struct mlt_budget first_budget;
    struct mlt_budget solved_budget;
    struct mlt_budget stray_budget;
    struct mlt_address addresses[MAX_ADDRESSES];
    __u64 one_time_ids;
    struct mlt_budget hand_up_budget;
};

/* A device that the gate is attached to. */
struct mlt_device {
    /* Its place in mlt_delivery, and its row of mlt_xsks. */
    __u16 slot;
    /* The longest UDP payload that its sockets take. */
    __u16 max_packet;
    __u8 takes_multi_buffer;
    __u8 hands_up_puzzles;
    __u8 has_vlans;
    __u8 zero;
    __u64 vlans[VLAN_IDS / 64];
};

/* What one CPU has seen of one device. */
struct mlt_delivery {
    __u64 redirected;
    /* One more than the highest queue that had a packet of ours and no socket. */
    __u64 queues_wanted;
    __u64 hand_up_repaid_ns;
};

struct mlt_token_key {
    __u64 tag[2];
    __u64 mask[2];
};

struct mlt_secrets {
    __u64 knock[2];
    __u64 owner[2];
    __u64 puzzle[2][2];
    struct mlt_token_key tokens[2];
    __u64 newest_token_key;
};

struct mlt_tunnel_key {
    __u64 id;
};

struct mlt_tunnel {
    struct mlt_address peer;
    __u16 peer_port;
    __u8 worker;
    __u8 throttled;
    __u32 zero;
    __u64 stray_repaid_ns;
};

/* The tokens of one slot that are spent. A word is its first counter, then a bit for each of 32. */
struct mlt_window {
    __u64 words[WINDOW_WORDS];
};

/* Each packet adds to exactly one of these, and a refused solution also to its own. */
struct mlt_stats {
    __u64 passed;
    __u64 passed_merged;
    __u64 steered;
    __u64 steered_stray;
    __u64 admitted_first;
    __u64 puzzles_posed;
    __u64 puzzles_solved;
    __u64 dropped_malformed;
    __u64 dropped_unknown;
    __u64 dropped_knock;
    __u64 dropped_blocked;
    __u64 dropped_stray;
    __u64 dropped_budget;
    __u64 dropped_token_forged;
    __u64 dropped_token_spent;
    __u64 solutions_refused;
    __u64 admitted_follower;
    __u64 passed_no_socket;
    __u64 dropped_puzzle_budget;
};

struct mlt_load {
    __u64 first_repaid_ns;
    __u64 solved_repaid_ns;
    __u64 puzzles_until_ns;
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

struct mlt_sample {
    struct mlt_address source;
    __u64 time_ns;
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

/* The daemon's own gate spends from the same memory. */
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

/* The daemon sizes this. It is no LRU map, which would evict live tunnels. */
struct {
    __uint(type, BPF_MAP_TYPE_HASH);
    __uint(map_flags, BPF_F_NO_PREALLOC);
    __uint(max_entries, 1);
    __type(key, struct mlt_tunnel_key);
    __type(value, struct mlt_tunnel);
} mlt_tunnels SEC(".maps");

/* Four bits for each cell, which count the keys above that hash to it; then the hash's multiplier.
 */
struct {
    __uint(type, BPF_MAP_TYPE_ARRAY);
    __uint(map_flags, BPF_F_MMAPABLE);
    __uint(max_entries, FILTER_WORDS + 1);
    __type(key, __u32);
    __type(value, __u64);
} mlt_filter SEC(".maps");

/* Apart from the tunnels, which the daemon rewrites when a peer moves. */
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
