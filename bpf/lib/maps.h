// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// The pinned maps, which outlive programs and agents. dataplane/layout.py reads this file.
#include "tuple.h"

#define QUOTED(text) #text
#define PIN(name, version) PIN_FOLDER "/" #name "_v" QUOTED(version)
#define MAP(name, type, key, value, capacity, flags) \
    BPF_TABLE_PINNED(type, key, value, name, capacity, PIN(name, LAYOUT_VERSION), flags)
#define FLOW_MAP(name, type, key, value, capacity, flags) \
    BPF_TABLE_PINNED(type, key, value, name, capacity, PIN(name, FLOW_LAYOUT_VERSION), flags)

// The agent writes these.
MAP(settings, "array", u32, struct settings, 1, 0);
MAP(encryption, "array", u32, struct encryption, 1, 0);
FLOW_MAP(flow_layout, "array", u32, struct flow_layout, 1, 0);
MAP(edge_generation, "array", u32, u32, 1, 0);
MAP(links, "hash", u32, struct link, MAX_LINKS, BPF_F_NO_PREALLOC);
MAP(bridge_ports, "hash", u32, u32, MAX_LINKS, BPF_F_NO_PREALLOC);
MAP(route_sources, "lpm_trie", struct route_key, address_t, MAX_ROUTE_SOURCES, BPF_F_NO_PREALLOC);
MAP(pods, "hash", address_t, struct pod, MAX_POD_ADDRESSES, BPF_F_NO_PREALLOC);
MAP(networks, "lpm_trie", struct prefix, struct network, MAX_NETWORKS, BPF_F_NO_PREALLOC);
MAP(unmasqueraded, "lpm_trie", struct prefix, u8, MAX_UNMASQUERADED, BPF_F_NO_PREALLOC);
MAP(tunnel_peers, "hash", address_t, u8, MAX_TUNNEL_PEERS, BPF_F_NO_PREALLOC);
MAP(frontends, "hash", struct frontend_key, struct frontend, MAX_FRONTENDS, BPF_F_NO_PREALLOC);
MAP(cluster_ips, "hash", address_t, u8, MAX_FRONTENDS, BPF_F_NO_PREALLOC);
MAP(foreign_nat, "array", u32, u8, 1, 0);
MAP(untracked, "hash", struct frontend_key, u8, MAX_UNTRACKED, BPF_F_NO_PREALLOC);
MAP(source_ranges, "lpm_trie", struct source_range, u8, MAX_SOURCE_RANGES, BPF_F_NO_PREALLOC);
MAP(backends, "array", u32, struct backend, MAX_BACKENDS, 0);
MAP(dns_servers, "hash", address_t, u8, MAX_DNS_SERVERS, BPF_F_NO_PREALLOC);
MAP(dns_answers, "hash", struct dns_query, struct dns_answer, MAX_DNS_ANSWERS, BPF_F_NO_PREALLOC);
MAP(policy_subjects, "hash", struct subject_key, struct subject, MAX_POLICY_SUBJECTS, BPF_F_NO_PREALLOC);
MAP(policy_classes, "lpm_trie", struct class_key, u32, MAX_POLICY_ENTRIES, BPF_F_NO_PREALLOC);
MAP(policy_tables, "lpm_trie", struct table_key, u32, MAX_POLICY_ENTRIES, BPF_F_NO_PREALLOC);
// The verdicts. A map's name is its pin's, which other releases look for.
MAP(policy_rulings, "lpm_trie", struct port_key, struct policy_verdict, MAX_POLICY_ENTRIES,
    BPF_F_NO_PREALLOC);
// For `domainNames`: the servers that teach, with the least TTL in seconds, and each pod's table of patterns.
MAP(name_servers, "hash", address_t, u32, MAX_DNS_SERVERS, BPF_F_NO_PREALLOC);
MAP(pattern_tables, "hash", u32, u32, MAX_POD_ADDRESSES, BPF_F_NO_PREALLOC);
MAP(patterns, "lpm_trie", struct pattern_key, u32, MAX_POLICY_ENTRIES, BPF_F_NO_PREALLOC);

// The programs write these. An index has room for both keys of every slot, so it never fills.
FLOW_MAP(flows, "array", u32, struct flow, FLOW_ARRAY_SLOTS, 0);
FLOW_MAP(flow_index, "hash", struct tuple, struct flow_reference, MAX_FLOW_KEYS, 0);
FLOW_MAP(flows_extra, "hash", u32, struct flow, MAX_EXTRA_FLOWS, BPF_F_NO_PREALLOC);
FLOW_MAP(flow_index_extra, "hash", struct tuple, struct flow_reference, MAX_EXTRA_KEYS, BPF_F_NO_PREALLOC);
FLOW_MAP(extra_usage, "array", u32, struct extra_usage, 1, 0);
FLOW_MAP(flow_shares, "array", u32, u32, FLOW_SHARES, 0);
FLOW_MAP(flow_cursor, "array", u32, u32, 1, 0);
MAP(affinities, "lru_hash", struct affinity_key, struct affinity, MAX_AFFINITIES, 0);
MAP(fragments, "lru_hash", struct fragment_key, struct fragment_ports, MAX_FRAGMENTS, 0);
MAP(drops, "percpu_array", u32, u64, MAX_DROP_REASONS, 0);
MAP(denials, "hash", u32, u64, MAX_DENYING_RULES, BPF_F_NO_PREALLOC);
MAP(traffic, "hash", struct traffic_key, struct traffic, MAX_TRAFFIC_COUNTERS, BPF_F_NO_PREALLOC);
MAP(edges, "hash", struct edge_key, struct edge_sums, MAX_EDGES, BPF_F_NO_PREALLOC);
MAP(edge_counts, "array", u32, u32, 2, 0);
MAP(timings, "array", u32, struct histogram, 3, 0);
MAP(lost_records, "percpu_array", u32, u64, 2, 0);
MAP(dns_questions, "lru_hash", struct dns_exchange, struct dns_question, MAX_DNS_QUESTIONS, 0);
MAP(dns_hits, "lru_hash", struct dns_hit_key, struct dns_hit, MAX_DNS_HITS, 0);
MAP(learned, "hash", struct learned_key, struct learned_bucket, MAX_LEARNED_BUCKETS, BPF_F_NO_PREALLOC);
MAP(dns_streams, "lru_hash", struct dns_exchange, u32, MAX_DNS_QUESTIONS, 0);
MAP(dns_results, "percpu_array", u32, u64, 2, 0);

// bcc has no macro for a ring buffer that is pinned.
#define RING(name, bytes) \
    struct name##_table_t { \
        int key; \
        u32 leaf; \
        void *(*ringbuf_reserve)(u64); \
        void (*ringbuf_submit)(void *, u64); \
        u32 max_entries; \
    }; \
    __attribute__((section("maps/ringbuf:" PIN(name, LAYOUT_VERSION)))) struct name##_table_t name = { \
        .max_entries = bytes}

RING(records, RECORD_RING_BYTES);
RING(dns_replies, DNS_RING_BYTES);
RING(dns_pieces, DNS_RING_BYTES);

INLINE struct settings *get_settings(void)
{
    u32 only = 0;
    return settings.lookup(&only);
}

INLINE struct link *find_link(u32 ifindex)
{
    return links.lookup(&ifindex);
}

INLINE struct pod *find_pod(address_t *address)
{
    return pods.lookup(address);
}

// The ifindex of the local pod with this address, or 0.
INLINE u32 pod_of(address_t *address)
{
    struct pod *pod = find_pod(address);
    return pod ? pod->ifindex : 0;
}

INLINE struct prefix host_prefix(const address_t *address, bool ipv6)
{
    return (struct prefix){.length = 32 + 128, .ipv6 = ipv6, .address = *address};
}

INLINE enum place place_of(const address_t *address, bool ipv6)
{
    struct prefix key = host_prefix(address, ipv6);
    struct network *network = networks.lookup(&key);
    return network ? network->place : PLACE_OUTSIDE;
}

INLINE bool is_peer(enum place place)
{
    return place == PLACE_PEER_PODS || place == PLACE_PEER_NODE;
}

INLINE bool is_here(enum place place)
{
    return place == PLACE_THIS_NODE || place == PLACE_LOCAL_PODS;
}

INLINE bool is_unmasqueraded(const address_t *address, bool ipv6)
{
    struct prefix key = host_prefix(address, ipv6);
    u8 *is_exempt = unmasqueraded.lookup(&key); // 0 makes a hole in a wider network
    return is_exempt && *is_exempt;
}

// What the node's own traffic to `destination` would have as its source on this link. Towards other
// nodes' pods that is always the link's usual one, which those nodes know.
INLINE address_t *source_on(u32 ifindex, const address_t *destination, bool ipv6)
{
    struct route_key key = {32 + 32 + 128, ifindex, ipv6, *destination};
    address_t *source = route_sources.lookup(&key);
    if (source && place_of(destination, ipv6) != PLACE_PEER_PODS)
        return source;
    struct link *link = find_link(ifindex);
    return link ? of_family(link->sources, ipv6) : NULL;
}

INLINE void count_drop(u32 reason)
{
    u64 *count = drops.lookup(&reason);
    if (count)
        ++*count;
}

// Drops and counts the packet, but writes no flow record. It is unreadable, or has its record already.
INLINE int drop_unrecorded(enum drop_reason reason)
{
    count_drop(reason);
    return TC_ACT_SHOT;
}
