// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// The flow table: an array of slots, and an index that leads from either direction's tuple to the
// slot. Whoever marks a slot busy owns it and both of its keys, so they come and go together.
#include "tcp.h"
#include "work.h"

#define CLOSED_TIMEOUT (2 * SECOND) // for stragglers; its record waits that long
#define HANDSHAKE_TIMEOUT (120 * SECOND)
#define HALF_CLOSED_TIMEOUT (3600 * SECOND)
#define EXCHANGE_TIMEOUT (30 * SECOND)
#define STREAM_TIMEOUT (120 * SECOND)
#define SCTP_TIMEOUT (210 * SECOND) // several of its heartbeats
// An answered flow without TCP's handshake counts as a conversation once it has lasted this long.
#define STREAM_AGE (2 * SECOND)

// Older verifiers bound one search. Four miss the room in a table that is 95% full once in 500,000.
#define SLOT_SEARCHES 4
#define SLOT_PROBES 64
#define PROBES_BEFORE_EVICTING 8
#define PROBES_BEFORE_SKIPPING 3

INLINE struct flow *flow_at(u32 slot)
{
    return flows.lookup(&slot);
}

INLINE bool still_holds(struct flow *flow, const struct flow_reference *reference)
{
    return (u16)READ_ONCE(flow->serial) == reference->serial;
}

INLINE struct flow *find_flow(struct tuple *key, struct flow_reference *reference)
{
    struct flow_reference *found = flow_index.lookup(key);
    if (!found)
        return NULL;
    *reference = *found;
    struct flow *flow = flow_at(reference->slot);
    return flow && still_holds(flow, reference) ? flow : NULL;
}

INLINE struct side *own_side(struct flow *flow, const struct flow_reference *reference)
{
    return &flow->sides[reference->side & 1];
}

INLINE struct side *other_side(struct flow *flow, const struct flow_reference *reference)
{
    return &flow->sides[~reference->side & 1];
}

INLINE bool add_key(struct tuple *key, const struct flow_reference *flow, u16 side)
{
    struct flow_reference reference = {flow->slot, flow->serial, side};
    return flow_index.insert(key, &reference) == 0;
}

INLINE void remove_key(struct tuple *key)
{
    flow_index.delete(key);
}

INLINE u64 idle_timeout(const struct flow *flow, const struct settings *settings)
{
    if (flow->sides[0].key.protocol == IPPROTO_SCTP)
        return SCTP_TIMEOUT;
    if (flow->sides[0].key.protocol != IPPROTO_TCP)
        return flow->confirmed ? STREAM_TIMEOUT : EXCHANGE_TIMEOUT;
    if (is_closed(flow))
        return CLOSED_TIMEOUT;
    if (!flow->confirmed)
        return HANDSHAKE_TIMEOUT;
    if (is_half_closed(flow) && settings->tcp_idle_timeout > HALF_CLOSED_TIMEOUT)
        return HALF_CLOSED_TIMEOUT;
    return settings->tcp_idle_timeout;
}

INLINE bool has_expired(const struct flow *flow, const struct settings *settings, u64 now)
{
    // Signed, as another CPU may have read the clock later.
    return (s64)(now - flow->last_seen) > (s64)idle_timeout(flow, settings);
}

// Whether its slot and its ports may go to a new flow at no loss.
INLINE bool is_over(const struct flow *flow, const struct settings *settings, u64 now)
{
    return is_closed(flow) || has_expired(flow, settings, now);
}

// A pod at either end has gone, or its address has a new owner.
INLINE bool has_lost_pod(struct flow *flow)
{
    return pod_of(&flow->sides[0].key.source) != flow->sides[0].pod ||
           pod_of(&flow->sides[1].key.source) != flow->sides[1].pod;
}

INLINE void set_state(struct flow *flow, enum slot_state state)
{
    bpf_spin_lock(&flow->lock);
    flow->state = state;
    bpf_spin_unlock(&flow->lock);
}

INLINE enum end_reason natural_end(const struct flow *flow, enum end_reason otherwise)
{
    if (flow->sides[0].acknowledged_fin & flow->sides[1].acknowledged_fin)
        return END_CLOSED;
    return flow->sides[0].sent_reset | flow->sides[1].sent_reset ? END_RESET : otherwise;
}

// Marks the slot busy and takes its flow, if any, out of the index. Returns the state that it had,
// which is busy if another CPU was first.
INLINE enum slot_state seize(struct flow *flow, const struct flow_reference *reference,
                             enum end_reason reason)
{
    u8 before = SLOT_BUSY;
    bpf_spin_lock(&flow->lock);
    if (still_holds(flow, reference)) {
        before = flow->state;
        flow->state = SLOT_BUSY;
    }
    bpf_spin_unlock(&flow->lock);
    if (before == SLOT_LIVE) {
        remove_key(&flow->sides[0].key);
        remove_key(&flow->sides[1].key);
        flow->end_reason = reason;
    }
    return before;
}

// Whoever next wants the slot reports the flow, which keeps that work off the packet's way.
INLINE void end_flow(struct flow *flow, const struct flow_reference *reference, enum end_reason reason)
{
    enum slot_state before = seize(flow, reference, reason);
    if (before != SLOT_BUSY)
        set_state(flow, before == SLOT_FREE ? SLOT_FREE : SLOT_ENDED);
}

INLINE u32 slot_after(u32 slot)
{
    return slot + 1 < MAX_FLOWS ? slot + 1 : 0;
}

// Looks at one slot for `claim_slot`. True if the slot is as good as free.
INLINE bool consider_victim(struct work *work, const struct settings *settings, u32 slot)
{
    struct flow *flow = flow_at(slot);
    if (!flow)
        return false;
    u16 serial = READ_ONCE(flow->serial);
    u8 state = READ_ONCE(flow->state);
    if (state == SLOT_BUSY)
        return false;
    bool vacant = state != SLOT_LIVE || is_over(flow, settings, work->now);
    if (vacant || (!flow->confirmed && flow->last_seen < READ_ONCE(work->victim_last_seen))) {
        work->victim = (struct flow_reference){.slot = slot, .serial = serial};
        work->victim_last_seen = flow->last_seen;
    }
    return vacant;
}

// Finds a slot for a new flow and marks it busy. Its reference and former state are `work->victim`'s.
//
// Slots are taken in turn, so the one tried first is the oldest. Further tries are random, to get
// past runs of long-lived flows; where that is hard, the turn skips to the slot that was found. Failing
// a vacant slot, the idlest unconfirmed flow makes room.
INLINE struct flow *claim_slot(struct work *work, const struct settings *settings)
{
    const u64 no_victim = ~0ULL;
    u32 only = 0;
    u32 *turn = flow_cursor.lookup(&only);
    if (!turn)
        return NULL;
    work->victim_last_seen = no_victim;
    LOOP (int probe = 0; probe < SLOT_PROBES; probe++) {
        u32 slot = probe ? bpf_get_prandom_u32() % MAX_FLOWS : *turn;
        if (!probe || probe >= PROBES_BEFORE_SKIPPING)
            *turn = slot_after(slot);
        if (!consider_victim(work, settings, slot) &&
            (probe < PROBES_BEFORE_EVICTING || READ_ONCE(work->victim_last_seen) == no_victim))
            continue;
        struct flow *flow = flow_at(READ_ONCE(work->victim.slot));
        if (!flow)
            break;
        work->victim_state = seize(flow, &work->victim, END_EVICTED);
        if (READ_ONCE(work->victim_state) != SLOT_BUSY)
            return flow;
        work->victim_last_seen = no_victim;
    }
    return NULL;
}

// The end of a handshake or of a connection is worth the precise clock, which costs 20 times more.
INLINE u64 note_milestone(struct flow *flow)
{
    u64 now = bpf_ktime_get_ns();
    if (flow->saw_syn && flow->confirmed) {
        flow->saw_syn = false;
        flow->handshake_microseconds = (now - flow->started) / 1000 + 1;
    }
    return now;
}

INLINE void record_packet(struct work *work, struct flow *flow, struct side *side, struct side *other)
{
    u64 now = work->now;
    if (work->headers.tuple.protocol != IPPROTO_TCP) {
        if (!flow->confirmed && flow->sides[1].packets && (s64)(work->now - flow->started) > (s64)STREAM_AGE)
            flow->confirmed = true;
    } else if (work->headers.tcp_flags) {
        if (follow_tcp(&work->headers, flow, side, other))
            now = note_milestone(flow);
    }
    if (now > flow->last_seen)
        flow->last_seen = now;
    __sync_fetch_and_add(&side->packets, 1);
    __sync_fetch_and_add(&side->bytes, work->headers.length);
}
