// SPDX-License-Identifier: MIT OR Apache-2.0
/* A dispatcher by libxdp's protocol: it runs several XDP programs on one interface, each of which
 * replaces one of the functions below. The names and the layout are that protocol's. */

#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

#define MAX_MEMBERS 10
/* What an empty position returns. No XDP action has this value. */
#define NO_ACTION 31

/* userspace/xdp/src/attach/dispatcher.rs fills it in. */
volatile const struct {
    __u8 magic;
    __u8 version;
    __u8 members;
    __u8 takes_multi_buffer;
    __u32 continue_on[MAX_MEMBERS];
    __u32 priorities[MAX_MEMBERS];
    __u32 flags[MAX_MEMBERS];
#if VERSION >= 3
    __u8 is_device_bound;
#endif
} conf;

#define EACH_POSITION(X) X(0) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) X(9)

/* The compiler must assume nothing about the result. A member may resize a frame only if the
 * function that it replaces does. */
#define DEFINE(position)                                                                           \
    __noinline int prog##position(struct xdp_md *ctx) {                                            \
        volatile int action = bpf_xdp_adjust_tail(ctx, 0) ? XDP_ABORTED : NO_ACTION;               \
        return action;                                                                             \
    }

#define RUN(position)                                                                              \
    if (position < conf.members) {                                                                 \
        int action = prog##position(ctx);                                                          \
        if (!(conf.continue_on[position] >> action & 1))                                           \
            return action;                                                                         \
    }

EACH_POSITION(DEFINE)

SEC(SECTION)
int xdp_dispatcher(struct xdp_md *ctx) {
    EACH_POSITION(RUN)
    return XDP_PASS;
}

__uint(dispatcher_version, VERSION) SEC("xdp_metadata");
char LICENSE[] SEC("license") = "Dual MIT/GPL";
