/* The constants and map layouts that the gate shares with Rust. userspace/io/src/bindings.rs is
 * generated from this file, and a test of minimalt-xdp fails if it is out of date. */
#pragma once

#include <linux/types.h>

#define MAX_ADDRESSES 16
#define MAX_DEVICES 32
#define MAX_QUEUES 256
#define VLAN_IDS 4096
#define WINDOW_WORDS 32
#define FILTER_CELL_BITS 20
#define FILTER_WORDS ((1 << FILTER_CELL_BITS) / 16)

#define SOLUTION_BUCKETS 32768
#define SOLUTION_WAYS 8
#define SOLUTION_LIFETIME_MS 4000
/* A solution admits this many packets, which is a whole first flight. Also a way's count mask. */
#define SOLUTION_PACKETS 31ULL
/* Only this many of those packets may cost a key agreement. */
#define SOLUTION_AGREEMENTS 3
/* Another CPU may have posed the puzzle by a clock that is some ticks ahead of this one's. */
#define CLOCK_SKEW_MS 100
/* The two puzzle keys alternate every 2^16 ms, and the daemon replaces the one not in use. */
#define PUZZLE_KEY_PERIOD_BITS 16
/* Puzzles continue for this long after first packets last exceeded their budget. */
#define PUZZLE_HOLD_NS 2000000000ULL
/* Every CPU reads the end of that period, so it is written only when it moves by this much. */
#define PUZZLE_HOLD_STEP_NS 50000000ULL

/* The source of one in this many rejected packets is recorded, in one of SAMPLES entries. */
#define SAMPLE_EVERY 64
#define SAMPLES 256

enum mlt_puzzle_mode { PUZZLE_AUTO, PUZZLE_ALWAYS, PUZZLE_NEVER };

/* Why a frame was delivered. `Mark` in userspace/io/src/gate/mod.rs explains each. */
enum mlt_mark { MARK_KNOWN, MARK_FIRST, MARK_FOLLOWER, MARK_PUZZLE };

/* IPv6, or IPv4 in its mapped form. */
struct mlt_address {
    __u8 bytes[16];
} __attribute__((aligned(8)));

/* A rate limit. Its state is kept apart, as the time at which the whole burst is available again.
 */
struct mlt_budget {
    __u64 cost_ns;
    __u64 burst_ns;
};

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
    struct mlt_budget daemon_puzzle_budget;
};

/* A device that the gate is attached to. */
struct mlt_device {
    /* Its row in mlt_delivery and mlt_xsks. */
    __u16 row;
    /* The longest UDP payload that its sockets take. */
    __u16 max_packet;
    __u8 takes_multi_buffer;
    __u8 daemon_sends_puzzles;
    __u8 has_vlans;
    __u8 zero;
    __u64 vlans[VLAN_IDS / 64];
};

/* What one CPU has seen of one device. */
struct mlt_delivery {
    __u64 redirected;
    /* One more than the highest queue that had a packet of ours and no socket. */
    __u64 queues_wanted;
    __u64 daemon_puzzle_repaid_ns;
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

struct mlt_tunnel {
    struct mlt_address peer;
    __u16 peer_port;
    __u8 worker;
    __u8 throttled;
    /* Unless it is 0, `peer` is a prefix. Only the entries of one-time IDs have one. */
    __u32 prefix_length;
    __u64 stray_repaid_ns;
};

/* Each packet increments exactly one of these, and solutions_refused too if it applies. */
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

struct mlt_sample {
    struct mlt_address source;
    __u64 time_ns;
};
