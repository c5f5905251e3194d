// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// The flow table: slots, and an index that leads from either direction's tuple to the slot. Whoever marks
// a slot busy owns it and both of its keys, so they come and go together.
//
// The first slots are an array, which is quickest. The extra ones beyond it, and their own index, are
// hashes that take memory only for the flows in them.
#include "timeout.h"
#include "work.h"

// An answered flow without TCP's handshake counts as a conversation once it has lasted this long.
#define STREAM_AGE (2 * SECOND)

INLINE bool is_extra(u32 slot)
{
    return __builtin_expect(slot >= FLOW_ARRAY_SLOTS, false);
}

INLINE struct flow *flow_at(u32 slot)
{
    if (!is_extra(slot))
        return flows.lookup(&slot);
    struct flow *flow = flows_extra.lookup(&slot);
    // Or LLVM makes one call of the two, which the kernel cannot turn into a plain load from the array.
    asm volatile("" : "+r"(flow));
    return flow;
}

INLINE struct extra_usage *get_extra_usage(void)
{
    u32 only = 0;
    return extra_usage.lookup(&only);
}

INLINE struct flow_reference *find_extra_key(struct tuple *key)
{
    struct extra_usage *usage = get_extra_usage();
    return usage && READ_ONCE(usage->flows) ? flow_index_extra.lookup(key) : NULL;
}

INLINE struct flow_reference *find_key(struct tuple *key)
{
    struct flow_reference *found = flow_index.lookup(key);
    return found ? found : find_extra_key(key);
}

INLINE bool still_holds(struct flow *flow, const struct flow_reference *reference)
{
    return (u16)READ_ONCE(flow->serial) == reference->serial;
}

INLINE struct flow *find_flow(struct tuple *key, struct flow_reference *reference)
{
    struct flow_reference *found = find_key(key);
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

INLINE void remove_key(struct tuple *key, u32 slot)
{
    if (is_extra(slot))
        flow_index_extra.delete(key);
    else
        flow_index.delete(key);
}

INLINE bool is_in_other_index(struct tuple *key, u32 slot)
{
    return is_extra(slot) ? flow_index.lookup(key) : find_extra_key(key);
}

// False if either index has the key. The second look is for a CPU that adds it to the other meanwhile.
INLINE bool add_key(struct tuple *key, const struct flow_reference *flow, u16 side)
{
    struct flow_reference reference = {flow->slot, flow->serial, side};
    if (is_in_other_index(key, reference.slot) ||
        (is_extra(reference.slot) ? flow_index_extra.insert(key, &reference)
                                  : flow_index.insert(key, &reference)))
        return false;
    if (!is_in_other_index(key, READ_ONCE(flow->slot)))
        return true;
    remove_key(key, READ_ONCE(flow->slot));
    return false;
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

// Marks the slot busy. Returns the state that it had, which is busy if another CPU was first.
INLINE enum slot_state mark_busy(struct flow *flow, const struct flow_reference *reference)
{
    u8 before = SLOT_BUSY;
    bpf_spin_lock(&flow->lock);
    if (still_holds(flow, reference)) {
        before = flow->state;
        flow->state = SLOT_BUSY;
    }
    bpf_spin_unlock(&flow->lock);
    return before;
}

// Likewise, and takes its flow, if any, out of the index.
INLINE enum slot_state seize(struct flow *flow, const struct flow_reference *reference,
                             enum end_reason reason)
{
    u8 before = mark_busy(flow, reference);
    if (before == SLOT_LIVE) {
        remove_key(&flow->sides[0].key, reference->slot);
        remove_key(&flow->sides[1].key, reference->slot);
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
