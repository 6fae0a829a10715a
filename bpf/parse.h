/* Finds a plain UDP datagram in a frame, and rewrites a frame into a reply. */
#pragma once

#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/udp.h>
#include <bpf/bpf_endian.h>

#include "maps.h"
#include "wire.h"

#define IP_DONT_FRAGMENT 0x4000
#define IP_FRAGMENT_BITS 0x3fff
#define REPLY_HOP_LIMIT 64
#define VLAN_TAG_LENGTH 4

struct datagram {
    struct mlt_address source;
    struct mlt_address destination;
    struct udphdr *udp;
    /* From the UDP header to the end of the IP packet, according to the IP header. */
    int ip_payload_length;
    int is_ipv6;
    __u64 tag_length;
};

static __always_inline void map_ipv4(struct mlt_address *out, __be32 address) {
    words(out)[0] = 0;
    words(out)[1] = (__u64)address << 32 | 0xffff0000;
}

/* False for anything else, such as a second VLAN tag, IP options, fragments or extension headers.
 * If such a packet is ours, it reaches the UDP socket and the Rust gate. */
static __always_inline int parse_udp(void *data, void *end, struct datagram *out) {
    struct ethhdr *ethernet = data;

    if ((void *)(ethernet + 1) > end)
        return 0;
    /* Without a branch, which would make the verifier go through all the rest twice. */
    __u64 difference = ethernet->h_proto ^ bpf_htons(ETH_P_8021Q);
    barrier_var(difference);
    out->tag_length = ((difference - 1) >> 63) * VLAN_TAG_LENGTH;
    const __be16 *type = (void *)&ethernet->h_proto + out->tag_length;
    struct iphdr *ipv4 = (void *)(type + 1);
    struct ipv6hdr *ipv6 = (void *)(type + 1);
    if ((void *)(ipv4 + 1) > end)
        return 0;
    __be16 protocol = *type;
    if (protocol == bpf_htons(ETH_P_IP)) {
        if (ipv4->version != 4 || ipv4->ihl != 5 || ipv4->protocol != IPPROTO_UDP ||
            ipv4->frag_off & bpf_htons(IP_FRAGMENT_BITS))
            return 0;
        map_ipv4(&out->source, ipv4->saddr);
        map_ipv4(&out->destination, ipv4->daddr);
        out->udp = (void *)(ipv4 + 1);
        out->ip_payload_length = bpf_ntohs(ipv4->tot_len) - (int)sizeof(*ipv4);
        out->is_ipv6 = 0;
    } else if (protocol == bpf_htons(ETH_P_IPV6)) {
        if ((void *)(ipv6 + 1) > end || ipv6->version != 6 || ipv6->nexthdr != IPPROTO_UDP)
            return 0;
        __builtin_memcpy(&out->source, &ipv6->saddr, 16);
        __builtin_memcpy(&out->destination, &ipv6->daddr, 16);
        out->udp = (void *)(ipv6 + 1);
        out->ip_payload_length = bpf_ntohs(ipv6->payload_len);
        out->is_ipv6 = 1;
    } else {
        return 0;
    }
    return (void *)(out->udp + 1) <= end;
}

/* No host has a multicast, broadcast, loopback or unspecified address on a wire, nor an IPv4 one
 * in an IPv6 header. The kernel would drop these, but they never reach it. */
static __always_inline int has_real_source(const struct datagram *in) {
    const __u8 *source = in->source.bytes;

    if (in->udp->source == 0)
        return 0;
    if (in->is_ipv6)
        return source[0] != 0xff && words(&in->source)[0] != 0;
    return source[12] != 0 && source[12] != 127 && (source[12] & 0xf0) != 0xe0 && source[12] != 255;
}

/* Whether the datagram continues past the frame's first buffer. */
static __always_inline int is_multi_buffer(struct xdp_md *ctx, const struct datagram *in) {
    return in->ip_payload_length > (void *)(long)ctx->data_end - (void *)in->udp;
}

static __always_inline int has_link_local_source(const struct datagram *in) {
    return in->source.bytes[0] == 0xfe && (in->source.bytes[1] & 0xc0) == 0x80;
}

static __always_inline __u64 sum_words(const void *start, const int bytes) {
    __u64 sum = 0;
#pragma unroll
    for (int i = 0; i < bytes / 4; i++)
        sum += ((const __u32 *)start)[i];
    return sum;
}

static __always_inline __u16 checksum(__u64 sum) {
#pragma unroll
    for (int i = 0; i < 4; i++)
        sum = (sum & 0xffff) + (sum >> 16);
    return ~sum;
}

#define SWAP(a, b)                                                                                 \
    do {                                                                                           \
        __u8 held[sizeof(a)] __attribute__((aligned(8)));                                          \
        __builtin_memcpy(held, &(a), sizeof(a));                                                   \
        __builtin_memcpy(&(a), &(b), sizeof(a));                                                   \
        __builtin_memcpy(&(b), held, sizeof(a));                                                   \
    } while (0)

/* Makes the frame a reply that holds `puzzle`, back the way it came and on its VLAN. */
static __always_inline int reply(struct xdp_md *ctx, const struct datagram *in,
                                 const struct puzzle_packet *puzzle) {
    const __u16 udp_length = sizeof(struct udphdr) + sizeof(*puzzle);
    void *data = (void *)(long)ctx->data, *end = (void *)(long)ctx->data_end;
    struct ethhdr *ethernet = data;
    int link_length = sizeof(*ethernet) + in->tag_length;
    struct iphdr *ipv4 = data + link_length;
    struct ipv6hdr *ipv6 = data + link_length;
    struct udphdr *udp;
    __u64 sum = bpf_htons(IPPROTO_UDP) + bpf_htons(udp_length);
    int length = link_length + udp_length;

    if ((void *)(ethernet + 1) > end || (void *)(ipv6 + 1) + udp_length > end)
        return XDP_DROP;
    SWAP(ethernet->h_source, ethernet->h_dest);
    if (in->is_ipv6) {
        SWAP(ipv6->saddr, ipv6->daddr);
        *(__be32 *)ipv6 = bpf_htonl(6 << 28);
        ipv6->payload_len = bpf_htons(udp_length);
        ipv6->hop_limit = REPLY_HOP_LIMIT;
        sum += sum_words(&ipv6->saddr, 32);
        udp = (void *)(ipv6 + 1);
        length += sizeof(*ipv6);
    } else {
        SWAP(ipv4->saddr, ipv4->daddr);
        ipv4->tos = 0;
        ipv4->tot_len = bpf_htons(sizeof(*ipv4) + udp_length);
        ipv4->id = 0;
        ipv4->frag_off = bpf_htons(IP_DONT_FRAGMENT);
        ipv4->ttl = REPLY_HOP_LIMIT;
        ipv4->check = 0;
        ipv4->check = checksum(sum_words(ipv4, sizeof(*ipv4)));
        sum += sum_words(&ipv4->saddr, 8);
        udp = (void *)(ipv4 + 1);
        length += sizeof(*ipv4);
    }
    SWAP(udp->source, udp->dest);
    udp->len = bpf_htons(udp_length);
    udp->check = 0;
    *(struct puzzle_packet *)(udp + 1) = *puzzle;
    udp->check = checksum(sum + sum_words(udp, udp_length)) ?: 0xffff;
    return bpf_xdp_adjust_tail(ctx, length - (int)bpf_xdp_get_buff_len(ctx)) ? XDP_DROP : XDP_TX;
}
