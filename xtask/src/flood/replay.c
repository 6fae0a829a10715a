// SPDX-License-Identifier: MIT OR Apache-2.0
/* Lets a test run repeat the gate on a new packet each time, as a flood would. The kernel alone
 * repeats one frame, which a puzzle overwrites and whose solution or token is soon spent. */

#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

/* All that the gate reads or writes of a frame. */
#define HEAD_WORDS 20

struct head {
    __u64 words[HEAD_WORDS];
    __u64 frame_length;
};

#define ARRAY(kind, value_type, name)                                                              \
    struct {                                                                                       \
        __uint(type, kind);                                                                        \
        __uint(max_entries, 1);                                                                    \
        __type(key, __u32);                                                                        \
        __type(value, value_type);                                                                 \
    } name SEC(".maps")

ARRAY(BPF_MAP_TYPE_ARRAY, struct head, heads);
ARRAY(BPF_MAP_TYPE_ARRAY, __u32, next);
ARRAY(BPF_MAP_TYPE_PROG_ARRAY, __u32, gate);

SEC("xdp.frags")
int replay(struct xdp_md *ctx) {
    __u32 zero = 0, *index = bpf_map_lookup_elem(&next, &zero);
    if (!index)
        return XDP_ABORTED;
    __u32 this_run = (*index)++;
    const struct head *head = bpf_map_lookup_elem(&heads, &this_run);
    if (!head)
        return XDP_ABORTED;
    int missing = head->frame_length - (ctx->data_end - ctx->data);
    if (missing && bpf_xdp_adjust_tail(ctx, missing))
        return XDP_ABORTED;
    __u64 *frame = (void *)(long)ctx->data;
    if ((void *)(frame + HEAD_WORDS) > (void *)(long)ctx->data_end)
        return XDP_ABORTED;
#pragma unroll
    for (int i = 0; i < HEAD_WORDS; i++)
        frame[i] = head->words[i];
    bpf_tail_call(ctx, &gate, 0);
    return XDP_ABORTED;
}

char LICENSE[] SEC("license") = "Dual MIT/GPL";
