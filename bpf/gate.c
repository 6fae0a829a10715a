// SPDX-License-Identifier: MIT OR Apache-2.0
/* The gate. userspace/io/src/gate/mod.rs makes the same decisions for the UDP socket. */

#include "deliver.h"
#include "maps.h"
#include "parse.h"
#include "puzzle.h"
#include "token.h"

#define NS_PER_MS 1000000

/* How the gate is attached. This file has one program for each way. */
enum attachment {
    ALONE,
    /* In a dispatcher. It is pinned there, and stays if the daemon and its helper are both killed,
     * so it filters only while a socket shows that the daemon runs. */
    OUR_DISPATCHER,
    /* The same, but a member of libxdp's dispatcher may not shorten a frame to make a puzzle. */
    ANY_DISPATCHER,
};

static __always_inline int count(__u64 *counter, int action) {
    ++*counter;
    return action;
}

static __always_inline void count_and_sample(__u64 *counter, const struct datagram *in) {
    if (++*counter % SAMPLE_EVERY)
        return;
    struct mlt_sample *sample = entry(&mlt_sample, bpf_get_prandom_u32() % SAMPLES);
    if (sample)
        *sample = (struct mlt_sample){in->source, bpf_ktime_get_boot_ns()};
}

static __always_inline int drop(__u64 *counter, const struct datagram *in) {
    count_and_sample(counter, in);
    return XDP_DROP;
}

/* The counter for a packet that must go to the kernel's socket, or NULL once `to` is set. */
static __always_inline __u64 *why_pass(struct xdp_md *ctx, struct mlt_stats *stats,
                                       const struct datagram *in, struct receiver *to) {
    if (!find_receiver(ctx, to))
        return &stats->passed_no_socket;
    /* Generic XDP sees several datagrams merged into one, which only the kernel can split. */
    if (in->ip_payload_length - (int)sizeof(*in->udp) > to->device->max_packet ||
        (!to->device->takes_multi_buffer && bpf_xdp_get_buff_len(ctx) > ctx->data_end - ctx->data))
        return &stats->passed_merged;
    /* Only the kernel knows which VLAN is the scope of such an address. */
    if (to->device->has_vlans && has_link_local_source(in))
        return &stats->passed;
    return NULL;
}

static __always_inline int is_ours(const struct mlt_config *config, const struct datagram *in) {
    if (in->udp->dest != bpf_htons(config->port))
        return 0;
    for (int i = 0; i < MAX_ADDRESSES && i < config->address_count; i++)
        if (same_address(&config->addresses[i], &in->destination))
            return 1;
    return 0;
}

static __always_inline int is_blocked(const struct mlt_config *config, const struct datagram *in) {
    struct mlt_prefix source = {.length = 128};

    if (!config->blocking)
        return 0;
    __builtin_memcpy(source.bytes, in->source.bytes, sizeof(source.bytes));
    return bpf_map_lookup_elem(&mlt_blocked, &source) != NULL;
}

/* A lookup in the large hash map costs two cache misses, so the small filter is asked first. */
static __always_inline struct mlt_tunnel *find_tunnel(const struct mlt_tunnel_key *key) {
    const __u64 *multiplier = entry(&mlt_filter, FILTER_WORDS);
    if (!multiplier)
        return NULL;
    __u32 cell = key->id * *multiplier >> (64 - FILTER_CELL_BITS);
    const __u64 *counts = entry(&mlt_filter, cell / 16);
    if (!counts || !(*counts >> 4 * (cell % 16) & 15))
        return NULL;
    return bpf_map_lookup_elem(&mlt_tunnels, key);
}

/* There is no upper bound here: `why_pass` handles packets that may be several merged ones. */
static __always_inline int has_valid_length(__u64 kind, int length) {
    if (kind <= KIND_TO_CLIENT)
        return length > SHORT_HEADER;
    if (kind == KIND_FIRST)
        return length >= BASE_PACKET;
    if (kind == KIND_PUZZLE)
        return length == sizeof(struct puzzle_packet);
    return kind == KIND_ANSWER && length > ANSWER_HEADER;
}

static __always_inline int is_from_peer(const struct mlt_tunnel *tunnel,
                                        const struct datagram *in) {
    return same_address(&tunnel->peer, &in->source) &&
           tunnel->peer_port == bpf_ntohs(in->udp->source) && !tunnel->throttled;
}

/* A peer behind an access router sends each token from another address. */
static __always_inline int is_token_from_peer(const struct mlt_tunnel *tunnel,
                                              const struct datagram *in) {
    if (!tunnel->prefix_length)
        return is_from_peer(tunnel, in);
    __u64 difference = bpf_be64_to_cpu(words(&tunnel->peer)[0] ^ words(&in->source)[0]);
    return !(difference >> (64 - tunnel->prefix_length));
}

static __always_inline int known_tunnel(struct xdp_md *ctx, const struct mlt_config *config,
                                        struct mlt_stats *stats, const struct datagram *in,
                                        struct mlt_tunnel *tunnel, int from_peer) {
    struct receiver to;
    __u64 *counter = why_pass(ctx, stats, in, &to);

    if (counter)
        return count(counter, XDP_PASS);
    if (from_peer)
        counter = &stats->steered;
    else if (take(&config->stray_budget, &tunnel->stray_repaid_ns, bpf_ktime_get_boot_ns()))
        counter = &stats->steered_stray;
    else
        return drop(&stats->dropped_stray, in);
    return count(counter, deliver(ctx, &to, tunnel->worker, MARK_KNOWN));
}

static __always_inline int by_token(struct xdp_md *ctx, const struct mlt_config *config,
                                    const struct mlt_secrets *secrets, struct mlt_stats *stats,
                                    const struct datagram *in, const struct token *token) {
    __u64 message;

    if (!open_token(secrets, token, &message))
        return drop(&stats->dropped_token_forged, in);
    struct mlt_tunnel_key key = {TUNNEL_INDEX_KEYS | message >> 32};
    struct mlt_tunnel *tunnel = bpf_map_lookup_elem(&mlt_tunnels, &key);
    struct mlt_window *window = bpf_map_lookup_elem(&mlt_windows, &key);
    if (!tunnel || !window)
        return drop(&stats->dropped_unknown, in);
    if (is_blocked(config, in))
        return drop(&stats->dropped_blocked, in);

    __u64 *word = &window->words[message / 32 % WINDOW_WORDS];
    __u64 spent = spend_token(*word, message);
    if (!spent)
        return drop(&stats->dropped_token_spent, in);
    /* Only a packet from the peer's address spends a token, so a copy from elsewhere cannot use it
     * first. Packets from a prefix reach several CPUs, whose writes may cross: a token then passes
     * once more, and the packet's number stops it. */
    int from_peer = is_token_from_peer(tunnel, in);
    if (from_peer)
        *word = spent;
    return known_tunnel(ctx, config, stats, in, tunnel, from_peer);
}

static __always_inline int demand_puzzle(struct xdp_md *ctx, const struct mlt_config *config,
                                         const struct mlt_secrets *secrets, struct mlt_stats *stats,
                                         const struct datagram *in,
                                         const struct first_header *header,
                                         const struct receiver *to, __u64 now,
                                         const enum attachment how) {
    int by_daemon = how == ANY_DISPATCHER || to->device->daemon_sends_puzzles;

    if (by_daemon &&
        !take(&config->daemon_puzzle_budget, &to->delivery->daemon_puzzle_repaid_ns, now))
        return drop(&stats->dropped_puzzle_budget, in);
    stats->solutions_refused += header->solved != 0;
    count_and_sample(&stats->puzzles_posed, in);
    if (by_daemon)
        return deliver(ctx, to, 0, MARK_PUZZLE);
    return pose(ctx, secrets, in, header, config->puzzle_bits, now / NS_PER_MS);
}

static __always_inline int new_tunnel(struct xdp_md *ctx, const struct mlt_config *config,
                                      const struct mlt_secrets *secrets, struct mlt_stats *stats,
                                      const struct datagram *in, const struct first_header *header,
                                      int solved, __u64 now, const enum attachment how) {
    struct mlt_load *load = entry(&mlt_load, 0);
    struct receiver to;
    __u64 *counter = why_pass(ctx, stats, in, &to);
    enum mlt_mark mark = MARK_FIRST;
    __u8 mode = config->puzzle_mode;

    if (counter)
        return count(counter, XDP_PASS);
    if (!load)
        return XDP_ABORTED;
    if (in->ip_payload_length - (int)sizeof(*in->udp) > MAX_PACKET)
        return drop(&stats->dropped_malformed, in);
    __u64 uses = solved ? spend(header->solution[1], header->time, now / NS_PER_MS, 1) : 0;
    if (uses > SOLUTION_AGREEMENTS) {
        counter = &stats->admitted_follower;
        mark = MARK_FOLLOWER;
    } else if (uses) {
        if (!take(&config->solved_budget, &load->solved_repaid_ns, now)) {
            /* Use the solution up, or the rest of its flight would bypass the budget. */
            spend(header->solution[1], header->time, now / NS_PER_MS, SOLUTION_PACKETS);
            return drop(&stats->dropped_budget, in);
        }
        counter = &stats->puzzles_solved;
    } else {
        int within_budget = take(&config->first_budget, &load->first_repaid_ns, now);

        if (mode == PUZZLE_NEVER && !within_budget)
            return drop(&stats->dropped_budget, in);
        if (!within_budget && load->puzzles_until_ns + PUZZLE_HOLD_STEP_NS < now + PUZZLE_HOLD_NS)
            load->puzzles_until_ns = now + PUZZLE_HOLD_NS;
        if (mode == PUZZLE_ALWAYS || (mode == PUZZLE_AUTO && now < load->puzzles_until_ns))
            return demand_puzzle(ctx, config, secrets, stats, in, header, &to, now, how);
        counter = &stats->admitted_first;
    }
    __u64 id = bpf_be64_to_cpu(header->id) & ID_MASK;
    return count(counter, deliver(ctx, &to, first_owner(secrets, id, config->workers), mark));
}

static __always_inline int gate(struct xdp_md *ctx, const enum attachment how) {
    void *data = (void *)(long)ctx->data, *end = (void *)(long)ctx->data_end;
    const struct mlt_config *config = entry(&mlt_config, 0);
    const struct mlt_secrets *secrets = entry(&mlt_secrets, 0);
    struct mlt_stats *stats = entry(&mlt_stats, 0);
    struct datagram in;
    struct receiver to;

    if (!config || !secrets || !stats)
        return XDP_PASS;
    if (!parse_udp(data, end, &in) || !is_ours(config, &in) || !is_on_our_vlan(ctx))
        return count(&stats->passed, XDP_PASS);
    if (how != ALONE && !find_receiver(ctx, &to))
        return count(&stats->passed_no_socket, XDP_PASS);

    const struct first_header *header = (void *)(in.udp + 1);
    int length = in.ip_payload_length - (int)sizeof(*in.udp);
    if (is_multi_buffer(ctx, &in)) {
        if (length > (long)bpf_xdp_get_buff_len(ctx) - ((void *)header - data))
            return drop(&stats->dropped_malformed, &in);
        if ((void *)(header + 1) > end)
            return count(&stats->passed, XDP_PASS);
    }
    if ((void *)header + SHORT_HEADER > end || bpf_ntohs(in.udp->len) != in.ip_payload_length ||
        !has_real_source(&in))
        return drop(&stats->dropped_malformed, &in);
    __u64 word = bpf_be64_to_cpu(header->id), kind = word >> ID_BITS;
    if (word >= TOKEN_MARK && config->one_time_ids && length > SHORT_HEADER)
        return by_token(ctx, config, secrets, stats, &in, (const void *)header);
    if (!has_valid_length(kind, length))
        return drop(&stats->dropped_malformed, &in);

    int to_client = kind != KIND_TO_SERVER && kind != KIND_FIRST;
    struct mlt_tunnel_key key = {(word & ID_MASK) | (__u64)to_client << ID_BITS};
    struct mlt_tunnel *tunnel = find_tunnel(&key);
    __u64 now = 0;
    int solved = 0;
    if (!tunnel) {
        if (kind != KIND_FIRST || !config->serving || (void *)(header + 1) > end)
            return drop(&stats->dropped_unknown, &in);
        now = coarse_now();
        solved = header->solved && config->puzzle_mode != PUZZLE_NEVER &&
                 solves(secrets, &in, header, now / NS_PER_MS);
        /* Puzzles go only to senders with a valid knock, so a solution replaces the knock. */
        if (!solved && !knocks(secrets, header))
            return drop(&stats->dropped_knock, &in);
    }
    if (is_blocked(config, &in))
        return drop(&stats->dropped_blocked, &in);
    if (tunnel)
        return known_tunnel(ctx, config, stats, &in, tunnel, is_from_peer(tunnel, &in));
    return new_tunnel(ctx, config, secrets, stats, &in, header, solved, now, how);
}

SEC("xdp.frags")
int mlt_gate(struct xdp_md *ctx) {
    return gate(ctx, ALONE);
}

SEC("xdp")
int mlt_gate_linked(struct xdp_md *ctx) {
    return gate(ctx, OUR_DISPATCHER);
}

SEC("xdp")
int mlt_gate_shared(struct xdp_md *ctx) {
    return gate(ctx, ANY_DISPATCHER);
}

char LICENSE[] SEC("license") = "Dual MIT/GPL";
