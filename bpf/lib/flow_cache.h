// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// The flow cache, which finds a recent flow without the index, whose lookup is several calls into the kernel.
//
// An entry is only a guess, which the slot itself confirms. So none is ever removed, and tuples that collide
// cost no more than a lookup in the index.
#include "flow.h"

#define FLOW_CACHE_BITS 15
#define TUPLE_WORDS (sizeof(struct tuple) / sizeof(u64))
#define GOLDEN_RATIO 0x9e3779b97f4a7c15ULL
#define TAG_BITS 0xfffe

// An entry of the cache. It is one word, so that no CPU reads half of another's write. `side` shares its
// field with bits of the hash.
union cached_flow {
    u64 word;
    struct flow_reference reference;
};

BPF_TABLE("array", u32, u64, flow_cache, 1 << FLOW_CACHE_BITS);

// This and `same_tuple` need tuples that are aligned to eight bytes.
INLINE u32 hash_tuple(const struct tuple *tuple)
{
    const u64 *words = (const u64 *)tuple;
    u64 hash = 0;
    for (int i = 0; i < TUPLE_WORDS; i++)
        hash = (hash ^ hash >> 32 ^ words[i]) * GOLDEN_RATIO;
    return (hash ^ hash >> 32) * GOLDEN_RATIO >> 32;
}

INLINE bool same_tuple(const struct tuple *a, const struct tuple *b)
{
    u64 difference = 0;
    for (int i = 0; i < TUPLE_WORDS; i++)
        difference |= ((const u64 *)a)[i] ^ ((const u64 *)b)[i];
    return !difference;
}

INLINE u64 *flow_cache_entry(u32 hash)
{
    u32 index = hash >> (32 - FLOW_CACHE_BITS);
    return flow_cache.lookup(&index);
}

INLINE void cache_flow(u32 hash, const struct flow_reference *flow, u16 side)
{
    union cached_flow cached = {.reference = {flow->slot, flow->serial, (hash & TAG_BITS) | side}};
    u64 *stored = flow_cache_entry(hash);
    if (stored)
        *stored = cached.word;
}

// Finds the packet's flow, in the cache or else in the index, and sets `packet->flow`.
INLINE struct flow *find_flow_cached(struct packet_context *packet)
{
    struct tuple *key = &packet->headers.tuple;
    u32 hash = hash_tuple(key);
    u64 *stored = flow_cache_entry(hash);
    union cached_flow cached = {stored ? READ_ONCE(*stored) : 0};
    cached.reference.side ^= hash & TAG_BITS;
    if (!(cached.reference.side & TAG_BITS)) {
        packet->flow = cached.reference;
        struct flow *flow = flow_at(cached.reference.slot);
        if (flow && is_same_flow(flow, &packet->flow) && READ_ONCE(flow->state) == SLOT_LIVE &&
            same_tuple(&own_side(flow, &packet->flow)->key, key))
            return flow;
    }
    struct flow *flow = find_flow(key, &packet->flow);
    if (flow)
        cache_flow(hash, &packet->flow, packet->flow.side);
    return flow;
}
