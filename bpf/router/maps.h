/* The access router's maps. None has an entry for an address or a flow. */
#pragma once

#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

#include "shared.h"

#define MAP(kind, name, key_type, value_type, entries)                                             \
    struct {                                                                                       \
        __uint(type, kind);                                                                        \
        __uint(max_entries, entries);                                                              \
        __type(key, key_type);                                                                     \
        __type(value, value_type);                                                                 \
    } name SEC(".maps")

MAP(BPF_MAP_TYPE_ARRAY, mlt_site, __u32, struct mlt_site, 1);
MAP(BPF_MAP_TYPE_ARRAY, mlt_site_keys, __u32, struct mlt_site_keys, 1);
MAP(BPF_MAP_TYPE_PERCPU_ARRAY, mlt_site_stats, __u32, struct mlt_site_stats, 1);

/* By a host's own address. There is room for as many again that have just left. */
MAP(BPF_MAP_TYPE_HASH, mlt_hosts, struct mlt_endpoint, struct mlt_host, 2 * MAX_HOSTS);
/* A host's ID, by its contact address. */
MAP(BPF_MAP_TYPE_HASH, mlt_contacts, struct mlt_contact, __u32, MAX_HOSTS);
/* By a host's ID: its own address, with port 0 if there is no such host, and its packets so far. */
MAP(BPF_MAP_TYPE_ARRAY, mlt_host_ids, __u32, struct mlt_endpoint, MAX_HOSTS);
MAP(BPF_MAP_TYPE_ARRAY, mlt_serials, __u32, __u32, MAX_HOSTS);

static __always_inline void *entry(void *array, __u32 index) {
    return bpf_map_lookup_elem(array, &index);
}

static __always_inline __u64 *halves(const void *address) {
    return (__u64 *)address;
}
