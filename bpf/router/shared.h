/* The constants and map layouts that the access router shares with Rust.
 * userspace/xdp/src/router/bindings.rs is generated from this file. */
#pragma once

#include <linux/types.h>

#define HOST_BITS 12
#define MAX_HOSTS (1 << HOST_BITS)
#define SERIAL_BITS 30
/* The port of every contact address. A one-time port has its top bit set. */
#define CONTACT_PORT 7400

/* What an address is for, which decides what the router lets through to it. */
enum mlt_purpose {
    /* The source of a packet under a token. Only ICMPv6 errors reach it. */
    PURPOSE_SOURCE,
    /* The source of a client's packets under one ID, and so where their answers go. */
    PURPOSE_TUNNEL,
    /* Fetched by a host, and given to its peer with a token. */
    PURPOSE_GRANT,
};

struct mlt_site {
    /* The first half of the prefix as a number, and the bits of that half that follow it. */
    __u64 network;
    __u64 subnet_mask;
    __u64 outside_mtu;
    __u32 inside;
    __u32 outside;
    /* Whether that interface may have packets whose checksum a device has yet to finish. */
    __u32 inside_is_virtual;
    __u32 outside_is_virtual;
};

struct mlt_address_key {
    __u64 rounds[3][2];
};

struct mlt_site_keys {
    struct mlt_address_key keys[2];
    __u64 binding[2];
    __u64 newest;
};

/* An address and a port, in network order. */
struct mlt_endpoint {
    __u8 address[16];
    __u16 port;
    __u8 zero[6];
} __attribute__((aligned(8)));

struct mlt_host {
    __u8 contact[16];
    __u32 id;
    /* It has left, but errors about its last packets must still be held back. */
    __u32 has_left;
} __attribute__((aligned(8)));

struct mlt_contact {
    __u8 address[16];
} __attribute__((aligned(8)));

struct mlt_site_stats {
    __u64 passed;
    __u64 translated_out;
    __u64 translated_in;
    __u64 translated_errors;
    /* Forged, altered or expired: the router cannot tell which. */
    __u64 dropped_invalid;
    __u64 dropped_no_host;
    __u64 dropped_malformed;
    __u64 dropped_leak;
};
