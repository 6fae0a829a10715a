/* The clear header, as in docs/protocol.md and userspace/proto/src/wire/header.rs. */
#pragma once

#include <linux/types.h>

#define ID_BITS 61
#define ID_MASK ((1ULL << ID_BITS) - 1)
#define SHORT_HEADER 32
#define ANSWER_HEADER 48
#define BASE_PACKET 1200
#define MAX_PACKET 1472
#define MAX_PUZZLE_BITS 32

enum packet_kind { KIND_TO_SERVER, KIND_TO_CLIENT, KIND_FIRST, KIND_PUZZLE, KIND_ANSWER };
/* Kinds 6 and 7, whose last bit is part of the token. */
#define TOKEN_MARK (3ULL << 62)

struct token {
    __be64 tag;
    __be64 masked;
};

/* Fields of type __u64 are fed to SipHash without a byte swap, so the host must be little-endian.
 */
struct first_header {
    __be64 id;
    __u64 nonce;
    __u64 tag[2];
    union {
        __u64 parameters;
        struct {
            __u8 version;
            __u8 key_slot;
            __u8 solved;
            __u8 bits;
            __be32 time;
        };
    };
    __u64 key[4];
    __u64 solution[2];
    __u64 knock;
};

struct puzzle_packet {
    __be64 id;
    __be32 time;
    __u8 bits;
    __u8 zero[3];
    __u64 masked[2];
    __u64 digest;
};

_Static_assert(sizeof(struct first_header) == 96, "first header");
_Static_assert(sizeof(struct puzzle_packet) == 40, "puzzle packet");
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "byte order");
