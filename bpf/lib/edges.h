// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// The sums of who talked to whom, which the agent takes every few seconds for the service map.
//
// Past half of a generation's room, addresses outside the cluster are left out of new keys. Past all of it,
// so is everything but the outcome. Either way, every connection is still counted.
#include "maps.h"

#define EDGES_PER_GENERATION (MAX_EDGES / 2)
#define EDGES_KEPT_FREE 16 // for the keys that hold only a client's kind and an outcome

INLINE struct edge_key edge_key_of(const struct tuple *tuple, enum client client)
{
    return (struct edge_key){
        .source = tuple->source,
        .destination = tuple->destination,
        .destination_port = bpf_ntohs(tuple->destination_port),
        .protocol = tuple->protocol,
        .client = client,
    };
}

// Leaves out of a key what there is no room for, when its generation has `count` entries.
INLINE void coarsen_edge_key(struct edge_key *key, u32 count)
{
    if (count >= EDGES_PER_GENERATION - EDGES_KEPT_FREE) {
        *key =
            (struct edge_key){.client = key->client, .outcome = key->outcome, .generation = key->generation};
    } else if (key->client == CLIENT_OUTSIDE) {
        key->source = (address_t){};
    } else if (!key->backend_port && key->outcome == OUTCOME_FORWARDED &&
               place_of(&key->destination, !is_ipv4_mapped(&key->destination)) == PLACE_OUTSIDE) {
        key->destination = (address_t){};
    }
}

INLINE struct edge_sums *find_or_add_edge(struct edge_key *key)
{
    u32 only = 0, *generation = edge_generation.lookup(&only);
    if (!generation)
        return NULL;
    u32 current = READ_ONCE(*generation), *count = edge_counts.lookup(&current);
    key->generation = current;
    struct edge_sums *sums = edges.lookup(key);
    if (sums || !count)
        return sums;
    if (READ_ONCE(*count) >= EDGES_PER_GENERATION / 2)
        coarsen_edge_key(key, READ_ONCE(*count));
    struct edge_sums nothing = {};
    if (!edges.insert(key, &nothing))
        __sync_fetch_and_add(count, 1);
    return edges.lookup(key);
}

INLINE void note_edge_times(struct edge_sums *sums, u64 started, u64 seen, u64 answered)
{
    if (answered > sums->last_answered)
        sums->last_answered = answered;
    if (started > sums->last_started)
        sums->last_started = started;
    if (seen > sums->last_seen)
        sums->last_seen = seen;
}
