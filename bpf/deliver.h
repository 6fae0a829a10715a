/* Hands a frame to the AF_XDP socket of the queue that it came on. */
#pragma once

#include "parse.h"

struct receiver {
    const struct mlt_device *device;
    struct mlt_delivery *delivery;
    __u32 socket;
};

/* False if the daemon does not read this device and queue. */
static __always_inline int find_receiver(struct xdp_md *ctx, struct receiver *out) {
    __u32 queue = ctx->rx_queue_index;

    out->device = entry(&mlt_devices, ctx->ingress_ifindex);
    if (!out->device || queue >= MAX_QUEUES)
        return 0;
    out->delivery = entry(&mlt_delivery, out->device->row);
    if (!out->delivery)
        return 0;
    out->socket = out->device->row * MAX_QUEUES + queue;
    if (entry(&mlt_xsks, out->socket))
        return 1;
    if (out->delivery->queues_wanted <= queue)
        out->delivery->queues_wanted = queue + 1;
    return 0;
}

/* Another VLAN may lead to another host with the same address, such as a guest on a bridge. */
static __always_inline int is_on_our_vlan(struct xdp_md *ctx) {
    const __be16 *tag = (void *)(long)ctx->data + 2 * ETH_ALEN;

    if ((void *)(tag + 2) > (void *)(long)ctx->data_end || tag[0] != bpf_htons(ETH_P_8021Q))
        return 1;
    __u16 vlan = bpf_ntohs(tag[1]) % VLAN_IDS;
    const struct mlt_device *device = entry(&mlt_devices, ctx->ingress_ifindex);
    return device && device->vlans[vlan / 64] >> vlan % 64 & 1;
}

/* A socket receives only from its own queue, which another worker may read. So the owner and the
 * mark are written over the destination MAC address, which is no longer needed. */
static __always_inline int deliver(struct xdp_md *ctx, const struct receiver *to, __u8 worker,
                                   enum mlt_mark mark) {
    int action = bpf_redirect_map(&mlt_xsks, to->socket, XDP_PASS);
    __u8 *frame = (void *)(long)ctx->data;

    if (action == XDP_REDIRECT && (void *)(frame + 2) <= (void *)(long)ctx->data_end) {
        frame[0] = worker;
        frame[1] = mark;
        to->delivery->redirected++;
    }
    return action;
}
