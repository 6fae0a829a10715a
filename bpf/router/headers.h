/* The headers that the access router reads, and how it rewrites them. */
#pragma once

#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ipv6.h>
#include <linux/udp.h>
#include <bpf/bpf_endian.h>

#include "maps.h"

#define FIRST_INFORMATIONAL_ICMP 128
/* Every translated packet leaves with the same, so that none shows where it came from. */
#define HOP_LIMIT 64
/* No packet from beyond the outside link has this, so a firewall can tell the translated ones. */
#define INWARD_HOP_LIMIT 255
#define VERSION_AND_ECN 0xf0300000

struct datagram {
    struct ipv6hdr ip;
    struct udphdr udp;
};

/* A host ends a packet to this port with its real destination, so that it can send in batches. */
#define TRAILER_PORT 9

/* The last 10 bytes of an address, and a port. */
struct trailer {
    __u16 address[5];
    __be16 port;
} __attribute__((aligned(4)));

struct icmp_error {
    struct ipv6hdr ip;
    __u8 type;
    __u8 code;
    __sum16 check;
    __be32 detail;
    struct datagram quoted;
};

static __always_inline struct mlt_endpoint endpoint(const struct in6_addr *address, __be16 port) {
    struct mlt_endpoint both = {.port = port};

    halves(both.address)[0] = halves(address)[0];
    halves(both.address)[1] = halves(address)[1];
    return both;
}

static __always_inline int is_in_prefix(const struct mlt_site *site, const struct in6_addr *it) {
    return (bpf_be64_to_cpu(halves(it)[0]) & ~site->subnet_mask) == site->network;
}

static __always_inline __u64 sum_address(const void *address) {
    const __u32 *words = address;

    return (__u64)words[0] + words[1] + words[2] + words[3];
}

static __always_inline __u16 fold(__u64 sum) {
#pragma unroll
    for (int i = 0; i < 3; i++)
        sum = (sum & 0xffff) + (sum >> 16);
    return sum + (sum >> 16);
}

/* Replaces an address, and returns what that adds to a sum over it (RFC 1624). */
static __always_inline __u64 set_address(struct in6_addr *address, const __u8 *to) {
    __u64 added = 4 * 0xffffffffULL - sum_address(address) + sum_address(to);

    halves(address)[0] = halves(to)[0];
    halves(address)[1] = halves(to)[1];
    return added;
}

static __always_inline __u64 set_port(__be16 *port, __be16 to) {
    __u64 added = (__u16) ~*port + to;

    *port = to;
    return added;
}

/* A local sender leaves only the pseudo-header's sum in the field, for a device to finish, and XDP
 * is not told. One finished checksum in 65,536 looks the same, and that packet is lost. */
static __always_inline int has_partial_checksum(const struct datagram *packet) {
    __u64 sum = sum_address(&packet->ip.saddr) + sum_address(&packet->ip.daddr);

    return packet->udp.check == fold(sum + packet->udp.len + bpf_htons(IPPROTO_UDP));
}

static __always_inline void translate(struct datagram *packet, struct in6_addr *address,
                                      __be16 *port, const struct mlt_endpoint *to, int is_partial) {
    __u64 in_address = set_address(address, to->address), in_port = set_port(port, to->port);
    __u16 check = packet->udp.check;

    if (is_partial)
        packet->udp.check = fold(check + in_address);
    else
        packet->udp.check = (__u16)~fold((__u16)~check + in_address + in_port) ?: 0xffff;
}

/* Makes the headers those of the packet without its trailer, and to the trailer's destination. */
static __always_inline void apply_trailer(struct datagram *packet, const struct trailer *trailer,
                                          int is_partial) {
    struct mlt_endpoint to = endpoint(&packet->ip.daddr, trailer->port);
    __be16 old_length = packet->udp.len;
    __be16 length = bpf_htons(bpf_ntohs(old_length) - sizeof(*trailer));
    __u64 in_length = (__u16)~old_length + length;
    const __u32 *words = (const void *)trailer;
    __u16 removed = fold((__u64)words[0] + words[1] + words[2]), check = packet->udp.check;

    /* After an odd number of bytes, it was summed with each pair swapped. */
    if (old_length & bpf_htons(1))
        removed = __builtin_bswap16(removed);
    /* The length is in the pseudo-header too. */
    packet->udp.check = is_partial ? fold(check + in_length)
                                   : ~fold((__u16)~check + 2 * in_length + (__u16)~removed);
    packet->udp.len = packet->ip.payload_len = length;
    __builtin_memcpy(to.address + 6, trailer->address, sizeof(trailer->address));
    translate(packet, &packet->ip.daddr, &packet->udp.dest, &to, is_partial);
}

/* Linux derives the flow label from the addresses and ports that the router hides. */
static __always_inline void clear_labels(struct ipv6hdr *ip) {
    *(__be32 *)ip &= bpf_htonl(VERSION_AND_ECN);
}
