// SPDX-License-Identifier: MIT OR Apache-2.0
/* The gate. userspace/datapath/src/gate.rs is the same decision for the kernel socket. */

#include "maps.h"
#include "parse.h"
#include "puzzle.h"
#include "token.h"

#define NS_PER_MS 1000000
/* Puzzles go on for this long after first packets last exceeded their budget. */
#define PUZZLE_HOLD_NS (2000ULL * NS_PER_MS)
/* Of the packets that are turned away, one in this many leaves its source as a sample. */
#define SAMPLE_EVERY 64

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

/* A socket hears only its own queue, so the owner is marked in the destination MAC address, which
 * nothing needs any more. A queue without a socket falls back to the kernel's. */
static __always_inline int steer(struct xdp_md *ctx, __u64 *counter, __u8 worker) {
    int action = bpf_redirect_map(&mlt_xsks, ctx->rx_queue_index, XDP_PASS);
    __u8 *frame = (void *)(long)ctx->data;

    if (action == XDP_REDIRECT && (void *)(frame + 1) <= (void *)(long)ctx->data_end)
        *frame = worker;
    return count(counter, action);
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

/* A miss in a large hash map waits for memory twice. The filter spares most unknown IDs that. */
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

/* Longer than MAX_PACKET is left to the caller. */
static __always_inline int length_suits(__u64 kind, int length) {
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

static __always_inline int known_tunnel(struct xdp_md *ctx, const struct mlt_config *config,
                                        struct mlt_stats *stats, const struct datagram *in,
                                        struct mlt_tunnel *tunnel) {
    if (is_from_peer(tunnel, in))
        return steer(ctx, &stats->steered, tunnel->worker);
    if (take(&config->stray_budget, &tunnel->stray_repaid_ns, bpf_ktime_get_boot_ns()))
        return steer(ctx, &stats->steered_stray, tunnel->worker);
    return drop(&stats->dropped_stray, in);
}

static __always_inline int by_token(struct xdp_md *ctx, const struct mlt_config *config,
                                    const struct mlt_secrets *secrets, struct mlt_stats *stats,
                                    const struct datagram *in, const struct token *token,
                                    int length) {
    __u64 message;

    if (!open_token(secrets, token, &message))
        return drop(&stats->dropped_token_forged, in);
    struct mlt_tunnel_key key = {SLOT_KEYS | message >> 32};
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
    /* Only the peer spends, so a copy from elsewhere cannot use a token up ahead of its packet. The
     * peer's packets reach one queue, so no two CPUs write a word. */
    if (is_from_peer(tunnel, in))
        *word = spent;
    if (length > MAX_PACKET)
        return count(&stats->passed_merged, XDP_PASS);
    return known_tunnel(ctx, config, stats, in, tunnel);
}

static __always_inline int new_tunnel(struct xdp_md *ctx, const struct mlt_config *config,
                                      const struct mlt_secrets *secrets, struct mlt_stats *stats,
                                      const struct datagram *in, const struct first_header *header,
                                      int solved, __u64 now) {
    struct mlt_load *load = entry(&mlt_load, 0);
    __u64 *admitted;
    __u32 now_ms = now / NS_PER_MS;
    __u8 mode = config->puzzle_mode;

    if (!load)
        return XDP_ABORTED;
    if (solved && spend(header->solution, bpf_ntohl(header->time), now_ms)) {
        if (!take(&config->solved_budget, &load->solved_repaid_ns, now))
            return drop(&stats->dropped_budget, in);
        admitted = &stats->puzzles_solved;
    } else {
        int within_budget = take(&config->first_budget, &load->first_repaid_ns, now);

        if (mode == PUZZLE_NEVER && !within_budget)
            return drop(&stats->dropped_budget, in);
        if (!within_budget)
            load->puzzles_until_ns = now + PUZZLE_HOLD_NS;
        if (mode == PUZZLE_ALWAYS || (mode == PUZZLE_AUTO && now < load->puzzles_until_ns)) {
            stats->solutions_refused += header->solved != 0;
            count_and_sample(&stats->puzzles_posed, in);
            return pose(ctx, secrets, in, header, config->puzzle_bits, now_ms);
        }
        admitted = &stats->admitted_first;
    }
    __u64 id = bpf_be64_to_cpu(header->id) & ID_MASK;
    return steer(ctx, admitted, first_owner(secrets, id, config->workers));
}

SEC("xdp")
int mlt_gate(struct xdp_md *ctx) {
    void *data = (void *)(long)ctx->data, *end = (void *)(long)ctx->data_end;
    const struct mlt_config *config = entry(&mlt_config, 0);
    const struct mlt_secrets *secrets = entry(&mlt_secrets, 0);
    struct mlt_stats *stats = entry(&mlt_stats, 0);
    struct datagram in;

    if (!config || !secrets || !stats)
        return XDP_PASS;
    if (!parse_udp(data, end, &in) || !is_ours(config, &in))
        return count(&stats->passed, XDP_PASS);

    const struct first_header *header = (void *)(in.udp + 1);
    int length = in.ip_payload_length - (int)sizeof(*in.udp);
    if ((void *)header + SHORT_HEADER > end || length > end - (void *)header ||
        bpf_ntohs(in.udp->len) != in.ip_payload_length || !has_real_source(&in))
        return drop(&stats->dropped_malformed, &in);
    __u64 word = bpf_be64_to_cpu(header->id), kind = word >> ID_BITS;
    if (word >= TOKEN_MARK && config->one_time_ids && length > SHORT_HEADER)
        return by_token(ctx, config, secrets, stats, &in, (const void *)header, length);
    if (!length_suits(kind, length))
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
        /* A puzzle is posed only to an ID and source that knocked, so its solution is a knock. */
        if (!solved && !knocks(secrets, header))
            return drop(&stats->dropped_knock, &in);
    }
    if (is_blocked(config, &in))
        return drop(&stats->dropped_blocked, &in);
    /* Generic XDP sees several datagrams merged into one, which only the kernel can split. */
    if (length > MAX_PACKET)
        return count(&stats->passed_merged, XDP_PASS);
    if (tunnel)
        return known_tunnel(ctx, config, stats, &in, tunnel);
    return new_tunnel(ctx, config, secrets, stats, &in, header, solved, now);
}

char LICENSE[] SEC("license") = "Dual MIT/GPL";
