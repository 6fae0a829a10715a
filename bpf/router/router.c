// SPDX-License-Identifier: MIT OR Apache-2.0
/* The access router. It rewrites addresses, and leaves forwarding to the kernel, whose routes,
 * firewall and queues therefore apply. docs/one-time-addresses.md has the rules. */

#include <linux/pkt_cls.h>

#include "../wire.h"
#include "cipher.h"
#include "headers.h"

#define AF_INET6 10
#define NO_HOST MAX_HOSTS

struct context {
    const struct mlt_site *site;
    const struct mlt_site_keys *keys;
    struct mlt_site_stats *stats;
};

/* A datagram, and the start of its payload: a kind and an ID, or half of a token. */
struct packet {
    struct datagram headers;
    __be64 word;
};

static __always_inline int count(__u64 *counter, int action) {
    ++*counter;
    return action;
}

static __always_inline int find_context(struct context *cx) {
    *cx =
        (struct context){entry(&mlt_site, 0), entry(&mlt_site_keys, 0), entry(&mlt_site_stats, 0)};
    return cx->site && cx->keys && cx->stats;
}

static __always_inline struct ipv6hdr *find_ipv6(struct xdp_md *ctx) {
    struct ethhdr *ethernet = (void *)(long)ctx->data;
    struct ipv6hdr *ip = (void *)(ethernet + 1);

    if ((void *)(ip + 1) > (void *)(long)ctx->data_end)
        return NULL;
    return ethernet->h_proto == bpf_htons(ETH_P_IPV6) ? ip : NULL;
}

static __always_inline struct packet *as_packet(struct xdp_md *ctx, struct ipv6hdr *ip) {
    struct packet *packet = (void *)ip;

    if ((void *)(packet + 1) > (void *)(long)ctx->data_end)
        return NULL;
    return ip->nexthdr == IPPROTO_UDP ? packet : NULL;
}

static __always_inline int is_from_client(__u64 word) {
    return word >> ID_BITS == KIND_TO_SERVER || word >> ID_BITS == KIND_FIRST;
}

static __always_inline __u32 contact_owner(const struct mlt_endpoint *contact) {
    const __u32 *id = bpf_map_lookup_elem(&mlt_contacts, contact->address);

    return id ? *id : NO_HOST;
}

/* Each address takes only the packets that it was made for. Otherwise a host's own peer could send
 * to a captured address, and learn from the answer whose it is. */
static __always_inline __u32 receiver(const struct context *cx, const struct packet *packet,
                                      int is_from_inside) {
    struct mlt_endpoint to = endpoint(&packet->headers.ip.daddr, packet->headers.udp.dest);
    __u64 word = bpf_be64_to_cpu(packet->word), message;
    int is_token = word >= TOKEN_MARK;

    if (to.port == bpf_htons(CONTACT_PORT))
        return is_from_client(word) || is_from_inside ? contact_owner(&to) : NO_HOST;
    if (is_token)
        halves(to.address)[1] ^= prf(cx->keys->binding, packet->word >> 8);
    if (is_from_client(word) || !open_address(cx->site, cx->keys, &to, &message))
        return NO_HOST;
    int fits = is_token
                   ? purpose_of(message) == PURPOSE_GRANT
                   : purpose_of(message) == PURPOSE_TUNNEL && !((message ^ word) & SERIAL_MASK);
    return fits ? host_of(message) : NO_HOST;
}

/* NULL once the drop is counted. */
static __always_inline const struct mlt_endpoint *find_host(const struct context *cx, __u32 id) {
    const struct mlt_endpoint *host = entry(&mlt_host_ids, id);

    if (host && host->port)
        return host;
    if (host)
        cx->stats->dropped_no_host++;
    else
        cx->stats->dropped_invalid++;
    return NULL;
}

static __always_inline int inward(const struct context *cx, struct packet *packet, int is_partial,
                                  int is_from_inside) {
    const struct mlt_endpoint *host = find_host(cx, receiver(cx, packet, is_from_inside));
    struct datagram *headers = &packet->headers;

    if (!host)
        return XDP_DROP;
    translate(headers, &headers->ip.daddr, &headers->udp.dest, host, is_partial);
    headers->ip.hop_limit = INWARD_HOP_LIMIT;
    return count(&cx->stats->translated_in, XDP_PASS);
}

/* The error is made to look as if it were about the packet that the host sent. */
static __always_inline int inward_error(const struct context *cx, struct icmp_error *error) {
    struct datagram *quoted = &error->quoted;
    struct mlt_endpoint from = endpoint(&quoted->ip.saddr, quoted->udp.source);
    __u32 id = NO_HOST;
    __u64 message;

    if (error->type >= FIRST_INFORMATIONAL_ICMP || quoted->ip.nexthdr != IPPROTO_UDP ||
        halves(&error->ip.daddr)[0] != halves(from.address)[0] ||
        halves(&error->ip.daddr)[1] != halves(from.address)[1])
        return count(&cx->stats->dropped_malformed, XDP_DROP);
    if (from.port == bpf_htons(CONTACT_PORT))
        id = contact_owner(&from);
    else if (open_address(cx->site, cx->keys, &from, &message))
        id = host_of(message);
    const struct mlt_endpoint *host = find_host(cx, id);
    if (!host)
        return XDP_DROP;
    __u64 added = set_address(&error->ip.daddr, host->address) +
                  set_address(&quoted->ip.saddr, host->address) +
                  set_port(&quoted->udp.source, host->port);
    error->check = ~fold((__u16)~error->check + added);
    return count(&cx->stats->translated_errors, XDP_PASS);
}

/* An ID already links its packets, so they share an address, and puzzles and NAT rules hold. */
static __always_inline void hide_source(const struct context *cx, struct packet *packet,
                                        const struct mlt_host *host, int is_partial) {
    struct mlt_endpoint source = endpoint((const void *)host->contact, bpf_htons(CONTACT_PORT));
    struct datagram *headers = &packet->headers;
    __u32 *serial = entry(&mlt_serials, host->id);
    __u64 word = bpf_be64_to_cpu(packet->word);

    if (word >= TOKEN_MARK && serial)
        seal(cx->site, cx->keys, host->id, PURPOSE_SOURCE, __sync_fetch_and_add(serial, 1),
             &source);
    else if (is_from_client(word))
        seal(cx->site, cx->keys, host->id, PURPOSE_TUNNEL, word, &source);
    translate(headers, &headers->ip.saddr, &headers->udp.source, &source, is_partial);
    clear_labels(&headers->ip);
    cx->stats->translated_out++;
}

/* False too if it is too big or has no route: the kernel then tells the host, at its own address.
 */
static __always_inline int leaves_site(struct xdp_md *ctx, const struct mlt_site *site,
                                       const struct ipv6hdr *ip) {
    struct bpf_fib_lookup route = {
        .family = AF_INET6,
        .l4_protocol = IPPROTO_UDP,
        .tot_len = sizeof(*ip) + bpf_ntohs(ip->payload_len),
        .ifindex = site->inside,
        /* A default route may be for this source alone. */
        .ipv6_src = {bpf_htonl(site->network >> 32), bpf_htonl((__u32)site->network)},
    };

    __builtin_memcpy(route.ipv6_dst, &ip->daddr, sizeof(route.ipv6_dst));
    long result = bpf_fib_lookup(ctx, &route, sizeof(route), 0);
    return (result == BPF_FIB_LKUP_RET_SUCCESS || result == BPF_FIB_LKUP_RET_NO_NEIGH) &&
           route.ifindex == site->outside;
}

static __always_inline int has_trailer(const struct packet *packet) {
    return packet->headers.udp.dest == bpf_htons(TRAILER_PORT) &&
           bpf_be64_to_cpu(packet->word) >= TOKEN_MARK;
}

static __always_inline int fits_outside(const struct mlt_site *site, const struct ipv6hdr *ip) {
    return sizeof(*ip) + bpf_ntohs(ip->payload_len) - sizeof(struct trailer) <= site->outside_mtu;
}

/* False if the packet is malformed. The kernel trims what is left beyond the new length. */
static __always_inline int take_trailer(struct xdp_md *ctx, struct datagram *packet,
                                        int is_partial) {
    __u32 length = bpf_ntohs(packet->udp.len), end = ETH_HLEN + sizeof(packet->ip) + length;
    struct trailer trailer;

    if (length < sizeof(packet->udp) + SHORT_HEADER + sizeof(trailer) ||
        bpf_xdp_load_bytes(ctx, end - sizeof(trailer), &trailer, sizeof(trailer)))
        return 0;
    apply_trailer(packet, &trailer, is_partial);
    return 1;
}

SEC("xdp.frags")
int mlt_inside(struct xdp_md *ctx) {
    struct ipv6hdr *ip = find_ipv6(ctx);
    struct packet *packet = ip ? as_packet(ctx, ip) : NULL;
    struct context cx;

    if (!find_context(&cx))
        return XDP_PASS;
    if (!packet)
        return count(&cx.stats->passed, XDP_PASS);
    struct mlt_endpoint from = endpoint(&ip->saddr, packet->headers.udp.source);
    const struct mlt_host *host = bpf_map_lookup_elem(&mlt_hosts, &from);
    int is_partial = cx.site->inside_is_virtual && has_partial_checksum(&packet->headers);
    int turns_back = is_in_prefix(cx.site, &ip->daddr);

    if (!host || host->has_left)
        return turns_back ? inward(&cx, packet, is_partial, 1) : count(&cx.stats->passed, XDP_PASS);
    /* Hosts send with a limit of 1, so that a router without this program forwards nothing. */
    ip->hop_limit = HOP_LIMIT;
    /* One with a trailer is for another site, which saves the lookup of its route. */
    if (has_trailer(packet) && (turns_back || fits_outside(cx.site, ip))) {
        if (!take_trailer(ctx, &packet->headers, is_partial))
            return count(&cx.stats->dropped_malformed, XDP_DROP);
    } else if (has_trailer(packet) || (!turns_back && !leaves_site(ctx, cx.site, ip))) {
        return count(&cx.stats->passed, XDP_PASS);
    }
    hide_source(&cx, packet, host, is_partial);
    return turns_back ? inward(&cx, packet, is_partial, 1) : XDP_PASS;
}

/* An answer would confirm a guess at a host's own address. */
static __always_inline int is_for_own_address(const struct datagram *packet) {
    struct mlt_endpoint to = endpoint(&packet->ip.daddr, packet->udp.dest);

    return bpf_map_lookup_elem(&mlt_hosts, &to) != NULL;
}

SEC("xdp.frags")
int mlt_outside(struct xdp_md *ctx) {
    struct ipv6hdr *ip = find_ipv6(ctx);
    struct icmp_error *error = (void *)ip;
    struct context cx;

    if (!find_context(&cx))
        return XDP_PASS;
    struct packet *packet = ip ? as_packet(ctx, ip) : NULL;
    if (!ip || !is_in_prefix(cx.site, &ip->daddr)) {
        if (packet && is_for_own_address(&packet->headers))
            return count(&cx.stats->dropped_leak, XDP_DROP);
        return count(&cx.stats->passed, XDP_PASS);
    }
    if (packet)
        return inward(&cx, packet,
                      cx.site->outside_is_virtual && has_partial_checksum(&packet->headers), 0);
    if (ip->nexthdr == IPPROTO_ICMPV6 && (void *)(error + 1) <= (void *)(long)ctx->data_end)
        return inward_error(&cx, error);
    return count(&cx.stats->dropped_malformed, XDP_DROP);
}

/* XDP does not see what the router's own kernel sends, so this runs as packets leave by the outside
 * interface. It drops errors that quote a host's own address, and any packet that still has one. */
SEC("classifier")
int mlt_egress(struct __sk_buff *skb) {
    struct icmp_error error __attribute__((aligned(8)));
    struct datagram *packet = (void *)&error;
    struct mlt_endpoint shown;
    struct context cx;

    if (skb->protocol != bpf_htons(ETH_P_IPV6) || !find_context(&cx) ||
        bpf_skb_load_bytes(skb, ETH_HLEN, packet, sizeof(*packet)))
        return TC_ACT_UNSPEC;
    if (packet->ip.nexthdr == IPPROTO_UDP && !is_in_prefix(cx.site, &packet->ip.saddr))
        shown = endpoint(&packet->ip.saddr, packet->udp.source);
    else if (error.ip.nexthdr == IPPROTO_ICMPV6 && error.type < FIRST_INFORMATIONAL_ICMP &&
             !bpf_skb_load_bytes(skb, ETH_HLEN, &error, sizeof(error)) &&
             error.quoted.ip.nexthdr == IPPROTO_UDP)
        shown = endpoint(&error.quoted.ip.daddr, error.quoted.udp.dest);
    else
        return TC_ACT_UNSPEC;
    if (!bpf_map_lookup_elem(&mlt_hosts, &shown))
        return TC_ACT_UNSPEC;
    return count(&cx.stats->dropped_leak, TC_ACT_SHOT);
}

char LICENSE[] SEC("license") = "Dual MIT/GPL";
