// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// Finding a recent flow without the index, whose lookup is several calls into the kernel.
//
// A shortcut is only a guess, which the slot itself confirms. So none is ever removed, and tuples
// that collide cost no more than a lookup in the index.
#include "flow.h"

#define SHORTCUT_BITS 15
#define TUPLE_WORDS (sizeof(struct tuple) / sizeof(u64))
#define GOLDEN_RATIO 0x9e3779b97f4a7c15ULL
#define TAG_BITS 0xfffe

// One word, so that no CPU reads half of another's. `side` shares its field with bits of the hash.
union shortcut {
    u64 word;
    struct flow_reference reference;
};

BPF_TABLE("array", u32, u64, shortcuts, 1 << SHORTCUT_BITS);

// Both of these need tuples that are aligned to eight bytes.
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

INLINE u64 *shortcut_for(u32 hash)
{
    u32 place = hash >> (32 - SHORTCUT_BITS);
    return shortcuts.lookup(&place);
}

INLINE void put_shortcut(u32 hash, const struct flow_reference *flow, u16 side)
{
    union shortcut shortcut = {.reference = {flow->slot, flow->serial, (hash & TAG_BITS) | side}};
    u64 *stored = shortcut_for(hash);
    if (stored)
        *stored = shortcut.word;
}

// `find_flow` for the packet in hand.
INLINE struct flow *find_packets_flow(struct work *work)
{
    struct tuple *key = &work->headers.tuple;
    u32 hash = hash_tuple(key);
    u64 *stored = shortcut_for(hash);
    union shortcut shortcut = {stored ? READ_ONCE(*stored) : 0};
    shortcut.reference.side ^= hash & TAG_BITS;
    if (!(shortcut.reference.side & TAG_BITS)) {
        work->flow = shortcut.reference;
        struct flow *flow = flow_at(shortcut.reference.slot);
        if (flow && still_holds(flow, &work->flow) && READ_ONCE(flow->state) == SLOT_LIVE &&
            same_tuple(&own_side(flow, &work->flow)->key, key))
            return flow;
    }
    struct flow *flow = find_flow(key, &work->flow);
    if (flow)
        put_shortcut(hash, &work->flow, work->flow.side);
    return flow;
}
