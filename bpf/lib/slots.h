// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// Finding a slot for a new flow.
//
// The array goes to whoever comes first. The extra slots are shared out: a client gets another only while
// it holds less than three times as many as are free, so the busiest leaves a quarter to the rest.
#include "flow.h"

// Older verifiers bound one search. Together they miss the last extra slot once in 20 million times.
#define SLOT_SEARCHES 6
#define SLOT_PROBES 40
#define ARRAY_PROBES 16
#define PROBES_BEFORE_SKIPPING 3
#define PROBES_BEFORE_EVICTING (ARRAY_PROBES + 8)

#define SHARE_OF_FREE 3
#define LEAST_SHARE (MAX_EXTRA_FLOWS / 64 + 1)
#define POD_SHARES 4096
#define NO_SHARE 0 // a counter that stays at zero, for flows that are open already
// The sweep frees a flow well within this time of its end, if the agent runs.
#define UNSWEPT_AGE (30 * SECOND)

// Which counter a client has. A pod's two addresses count together, and apart from all other clients.
INLINE u32 share_of(u32 pod, const address_t *address)
{
    const u64 *halves = (const u64 *)address;
    if (pod)
        return 1 + pod % (POD_SHARES - 1);
    return POD_SHARES + scramble(scramble(halves[0]) + halves[1]) % (FLOW_SHARES - POD_SHARES);
}

INLINE u32 share_of_flow(const struct flow *flow)
{
    return share_of(flow->sides[0].pod, &flow->sides[0].key.source);
}

// Counts the flow in a slot in or out.
INLINE void count_slot(const struct flow *flow, u32 slot, s32 change)
{
    if (!is_extra(slot))
        return;
    u32 share = share_of_flow(flow), *held = flow_shares.lookup(&share);
    struct extra_usage *usage = get_extra_usage();
    if (!held || !usage)
        return;
    __sync_fetch_and_add(held, change);
    __sync_fetch_and_add(&usage->flows, change);
}

// For a busy slot whose flow was counted.
INLINE void free_slot(struct flow *flow, u32 slot)
{
    count_slot(flow, slot, -1);
    if (is_extra(slot))
        flows_extra.delete(&slot);
    else
        set_state(flow, SLOT_FREE);
}

// Works out what the new flow's client may take, once the array has shown no room.
INLINE void assess_room(struct search *search)
{
    struct extra_usage *usage = get_extra_usage();
    u32 share = search->share, *held = flow_shares.lookup(&share);
    if (!usage || !held)
        return;
    u32 used = READ_ONCE(usage->flows), unused = used < MAX_EXTRA_FLOWS ? MAX_EXTRA_FLOWS - used : 0;
    search->is_within_share = *held < SHARE_OF_FREE * unused + LEAST_SHARE;
    search->holds_most = *held > used / 2;
    search->is_full = !unused;
    search->is_crowded = unused <= MAX_EXTRA_FLOWS / 32;
    // Extra slots have low numbers while they are few, which keeps the sweep short.
    u32 spread = 2 * used + LEAST_EXTRA_SPREAD;
    search->first = FLOW_ARRAY_SLOTS;
    search->count = spread < EXTRA_SLOTS ? spread : EXTRA_SLOTS;
    if (search->is_full | !search->is_within_share) {
        search->first = 0;
        search->count += FLOW_ARRAY_SLOTS;
    }
}

// The kernel makes an extra slot when it is first written. Its memory may have been another slot's a
// moment ago, so its serial starts anywhere.
INLINE struct flow *add_extra_slot(struct search *search, u32 slot)
{
    search->blank[offsetof(struct flow, serial) / sizeof(u32)] = bpf_get_prandom_u32();
    flows_extra.insert(&slot, (struct flow *)search->blank);
    return flows_extra.lookup(&slot);
}

// Past its share, a client only replaces its own flows, or it would gain each slot that others reuse. But
// no one client can crowd the table. That takes a flood from many addresses, which must not shut it out.
INLINE bool may_replace(struct work *work, const struct settings *settings, const struct flow *flow, u32 slot,
                        bool vacant)
{
    return READ_ONCE(work->search.is_crowded) || (vacant && !is_extra(slot)) ||
           share_of_flow(flow) == READ_ONCE(work->search.share) ||
           has_expired(flow, settings, work->now - UNSWEPT_AGE);
}

// Notes the slot as the one to take if nothing better turns up. True if it is as good as free.
INLINE bool consider(struct work *work, const struct settings *settings, struct flow *flow, u32 slot)
{
    struct search *search = &work->search;
    u16 serial = READ_ONCE(flow->serial);
    u8 state = READ_ONCE(flow->state);
    if (state == SLOT_BUSY)
        return false;
    bool vacant = state != SLOT_LIVE || is_over(flow, settings, work->now);
    if (!vacant && (flow->confirmed || flow->last_seen >= READ_ONCE(search->victim_last_seen)))
        return false;
    bool may_take = READ_ONCE(search->is_within_share) ? vacant || READ_ONCE(search->is_full)
                                                       : may_replace(work, settings, flow, slot, vacant);
    if (!may_take)
        return false;
    work->victim = (struct flow_reference){.slot = slot, .serial = serial};
    search->victim_last_seen = flow->last_seen;
    return vacant;
}

// The array's slots are taken in turn, so the one tried first is the oldest. Further tries are random, to
// get past runs of long-lived flows; where that is hard, the turn skips to the slot that was found.
INLINE u32 next_probe(struct search *search, u32 *turn, int probe)
{
    if (probe == ARRAY_PROBES)
        assess_room(search);
    if (probe >= ARRAY_PROBES)
        return READ_ONCE(search->first) + bpf_get_prandom_u32() % READ_ONCE(search->count);
    u32 slot = probe ? bpf_get_prandom_u32() % FLOW_ARRAY_SLOTS : *turn;
    if (!probe || probe >= PROBES_BEFORE_SKIPPING)
        *turn = slot + 1 < FLOW_ARRAY_SLOTS ? slot + 1 : 0;
    return slot;
}

// Finds a slot for a new flow of the client in `work->search.share`, and marks it busy. Its reference is
// `work->victim`. If the table or the client's share is full, the idlest unconfirmed flow makes room.
INLINE bool claim_slot(struct work *work, const struct settings *settings)
{
    const u64 no_victim = ~0ULL;
    struct search *search = &work->search;
    u32 only = 0, *turn = flow_cursor.lookup(&only);
    if (!turn)
        return false;
    search->victim_last_seen = no_victim;
    search->is_within_share = true;
    search->is_full = search->is_crowded = false;
    LOOP (int probe = 0; probe < SLOT_PROBES; probe++) {
        u32 slot = next_probe(search, turn, probe);
        struct flow *flow = flow_at(slot);
        if (!flow && READ_ONCE(search->is_within_share) && !READ_ONCE(search->is_full))
            flow = add_extra_slot(search, slot);
        if (!(flow && consider(work, settings, flow, slot)) &&
            (probe < PROBES_BEFORE_EVICTING || READ_ONCE(search->victim_last_seen) == no_victim))
            continue;
        flow = flow_at(READ_ONCE(work->victim.slot));
        search->victim_state = flow ? seize(flow, &work->victim, END_EVICTED) : SLOT_BUSY;
        if (READ_ONCE(search->victim_state) != SLOT_BUSY)
            return true;
        search->victim_last_seen = no_victim;
    }
    return false;
}

// Tells the agent whom to name.
INLINE void note_past_share(const address_t *client)
{
    struct extra_usage *usage = get_extra_usage();
    if (!usage)
        return;
    usage->refused_client = *client;
    __sync_fetch_and_add(&usage->refusals, 1);
}
