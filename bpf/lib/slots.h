// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// Finding a slot for a new flow.
//
// The array goes to whoever comes first. The extra slots are shared out: a client gets another only while
// it holds less than three times as many as are free, so the busiest leaves a quarter to the rest.
#include "flow.h"

// Older verifiers limit the probes of one search, so the stage repeats it. All searches together miss the
// last extra slot once in 20 million times.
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

// The index of a client's counter in `flow_shares`. A pod's two addresses count together, and apart from all
// other clients.
INLINE u32 share_of(u32 pod, const address_t *address)
{
    const u64 *halves = (const u64 *)address;
    if (pod)
        return 1 + pod % (POD_SHARES - 1);
    return POD_SHARES + mix_hash(mix_hash(halves[0]) + halves[1]) % (FLOW_SHARES - POD_SHARES);
}

INLINE u32 share_of_flow(const struct flow *flow)
{
    return share_of(flow->sides[ORIGINAL].pod, &flow->sides[ORIGINAL].key.source);
}

// Adds `change` to the counts of extra slots in use: the client's, and the total.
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

// Frees a busy slot whose flow was counted.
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
    search->is_crowded = (unused <= MAX_EXTRA_FLOWS / 32) & !search->holds_most;
    // Extra slots have low numbers while they are few, which keeps the sweep short.
    u32 spread = 2 * used + LEAST_EXTRA_SPREAD;
    search->first = FLOW_ARRAY_SLOTS;
    search->count = spread < EXTRA_SLOTS ? spread : EXTRA_SLOTS;
    if (search->is_full | !search->is_within_share) {
        search->first = 0;
        search->count += FLOW_ARRAY_SLOTS;
    }
}

// Creates an extra slot. Its memory may have been another slot's a moment ago, so its serial starts at
// random.
INLINE struct flow *add_extra_slot(struct search *search, u32 slot)
{
    search->blank[offsetof(struct flow, serial) / sizeof(u32)] = bpf_get_prandom_u32();
    flows_extra.insert(&slot, (struct flow *)search->blank);
    return flows_extra.lookup(&slot);
}

// Whether a client that is past its share may take this slot. It may replace its own flows, and take what is
// long expired or vacant in the array; otherwise it would gain each slot that others reuse. A crowded table
// lifts the rule, since a flood from many addresses must not shut this client out. That ends once it holds
// most of the extra slots, or it could take the whole table over from the flood.
INLINE bool may_replace(struct packet_context *packet, const struct settings *settings,
                        const struct flow *flow, u32 slot, bool vacant)
{
    return READ_ONCE(packet->search.is_crowded) || (vacant && !is_extra(slot)) ||
           share_of_flow(flow) == READ_ONCE(packet->search.share) ||
           has_expired(flow, settings, packet->now - UNSWEPT_AGE);
}

// Notes the slot as the one to take if nothing better turns up. True if it is as good as free.
INLINE bool consider_slot(struct packet_context *packet, const struct settings *settings, struct flow *flow,
                          u32 slot)
{
    struct search *search = &packet->search;
    u16 serial = READ_ONCE(flow->serial);
    u8 state = READ_ONCE(flow->state);
    if (state == SLOT_BUSY)
        return false;
    bool vacant = state != SLOT_LIVE || is_over(flow, settings, packet->now);
    if (!vacant && (flow->confirmed || flow->last_seen >= READ_ONCE(search->victim_last_seen)))
        return false;
    bool may_take = READ_ONCE(search->is_within_share) ? vacant || READ_ONCE(search->is_full)
                                                       : may_replace(packet, settings, flow, slot, vacant);
    if (!may_take)
        return false;
    packet->search.victim = (struct flow_reference){.slot = slot, .serial = serial};
    search->victim_last_seen = flow->last_seen;
    return vacant;
}

// The next slot to try. The array's slots are taken in turn, so the one at the cursor is the oldest. Further
// tries are random, to get past runs of long-lived flows. If several fail, the cursor skips to the slot that
// was found.
INLINE u32 next_probe(struct search *search, u32 *cursor, int probe)
{
    if (probe == ARRAY_PROBES)
        assess_room(search);
    if (probe >= ARRAY_PROBES)
        return READ_ONCE(search->first) + bpf_get_prandom_u32() % READ_ONCE(search->count);
    u32 slot = probe ? bpf_get_prandom_u32() % FLOW_ARRAY_SLOTS : *cursor;
    if (!probe || probe >= PROBES_BEFORE_SKIPPING)
        *cursor = slot + 1 < FLOW_ARRAY_SLOTS ? slot + 1 : 0;
    return slot;
}

// Finds a slot for a new flow of the client in `packet->search.share`, and marks it busy. Its reference is
// `packet->search.victim`. If the table or the client's share is full, the idlest unconfirmed flow makes
// room.
INLINE bool claim_slot(struct packet_context *packet, const struct settings *settings)
{
    const u64 no_victim = ~0ULL;
    struct search *search = &packet->search;
    u32 only = 0, *cursor = flow_cursor.lookup(&only);
    if (!cursor)
        return false;
    search->victim_last_seen = no_victim;
    search->is_within_share = true;
    search->is_full = search->is_crowded = false;
    LOOP (int probe = 0; probe < SLOT_PROBES; probe++) {
        u32 slot = next_probe(search, cursor, probe);
        struct flow *flow = flow_at(slot);
        if (!flow && READ_ONCE(search->is_within_share) && !READ_ONCE(search->is_full))
            flow = add_extra_slot(search, slot);
        if (!(flow && consider_slot(packet, settings, flow, slot)) &&
            (probe < PROBES_BEFORE_EVICTING || READ_ONCE(search->victim_last_seen) == no_victim))
            continue;
        flow = flow_at(READ_ONCE(packet->search.victim.slot));
        search->victim_state = flow ? take_slot(flow, &packet->search.victim, END_EVICTED) : SLOT_BUSY;
        if (READ_ONCE(search->victim_state) != SLOT_BUSY)
            return true;
        search->victim_last_seen = no_victim;
    }
    return false;
}

// Records a client that was refused for being past its share, so that the agent can name it.
INLINE void note_past_share(const address_t *client)
{
    struct extra_usage *usage = get_extra_usage();
    if (!usage)
        return;
    usage->refused_client = *client;
    __sync_fetch_and_add(&usage->refusals, 1);
}
