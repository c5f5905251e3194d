// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// The flow table: slots, and an index that leads from either direction's tuple to the slot. Whoever marks
// a slot busy owns it and both of its keys, so they come and go together.
//
// The first slots are an array, which is quickest. The extra ones beyond it, and their own index, are
// hashes that take memory only for the flows in them.
#include "timeout.h"
#include "packet_context.h"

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
    // Without this barrier LLVM merges the two lookups into one call, which the kernel cannot turn into a
    // plain load from the array.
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

// Whether the slot still holds the flow that `reference` was made for.
INLINE bool is_same_flow(struct flow *flow, const struct flow_reference *reference)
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
    return flow && is_same_flow(flow, reference) ? flow : NULL;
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

// Adds one direction's key to the slot's index. False if either index has the key already. The second check
// catches a CPU that adds it to the other index meanwhile.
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

// Whether a pod at either end has gone, or its address has a new owner.
INLINE bool has_lost_pod(struct flow *flow)
{
    return pod_of(&flow->sides[ORIGINAL].key.source) != flow->sides[ORIGINAL].pod ||
           pod_of(&flow->sides[REPLY].key.source) != flow->sides[REPLY].pod;
}

INLINE void set_state(struct flow *flow, enum slot_state state)
{
    bpf_spin_lock(&flow->lock);
    flow->state = state;
    bpf_spin_unlock(&flow->lock);
}

// How TCP has ended the flow, or `otherwise` if it has not.
INLINE enum end_reason natural_end(const struct flow *flow, enum end_reason otherwise)
{
    if (flow->sides[ORIGINAL].acknowledged_fin & flow->sides[REPLY].acknowledged_fin)
        return END_CLOSED;
    return flow->sides[ORIGINAL].sent_reset | flow->sides[REPLY].sent_reset ? END_RESET : otherwise;
}

// Marks the slot busy. Returns the state that it had, which is busy if another CPU was first.
INLINE enum slot_state mark_busy(struct flow *flow, const struct flow_reference *reference)
{
    u8 before = SLOT_BUSY;
    bpf_spin_lock(&flow->lock);
    if (is_same_flow(flow, reference)) {
        before = flow->state;
        flow->state = SLOT_BUSY;
    }
    bpf_spin_unlock(&flow->lock);
    return before;
}

// Marks the slot busy as `mark_busy` does, and takes its flow, if any, out of the index.
INLINE enum slot_state take_slot(struct flow *flow, const struct flow_reference *reference,
                                 enum end_reason reason)
{
    u8 before = mark_busy(flow, reference);
    if (before == SLOT_LIVE) {
        remove_key(&flow->sides[ORIGINAL].key, reference->slot);
        remove_key(&flow->sides[REPLY].key, reference->slot);
        flow->end_reason = reason;
    }
    return before;
}

// Ends a flow without reporting it. Whoever next wants the slot does that, so this packet need not wait.
INLINE void end_flow(struct flow *flow, const struct flow_reference *reference, enum end_reason reason)
{
    enum slot_state before = take_slot(flow, reference, reason);
    if (before != SLOT_BUSY)
        set_state(flow, before == SLOT_FREE ? SLOT_FREE : SLOT_ENDED);
}

// Times the end of a handshake or of a connection. Only those are worth the precise clock, which costs 20
// times more.
INLINE u64 time_milestone(struct flow *flow)
{
    u64 now = bpf_ktime_get_ns();
    if (flow->saw_syn && flow->confirmed) {
        flow->saw_syn = false;
        flow->handshake_microseconds = (now - flow->started) / 1000 + 1;
    }
    return now;
}

// Updates the flow's counters, TCP state and time of last use.
INLINE void record_packet(struct packet_context *packet, struct flow *flow, struct side *side,
                          struct side *other)
{
    u64 now = packet->now;
    if (packet->headers.tuple.protocol != IPPROTO_TCP) {
        if (!flow->confirmed && flow->sides[REPLY].packets &&
            (s64)(packet->now - flow->started) > (s64)STREAM_AGE)
            flow->confirmed = true;
    } else if (packet->headers.tcp_flags) {
        if (follow_tcp(&packet->headers, flow, side, other))
            now = time_milestone(flow);
    }
    if (now > flow->last_seen)
        flow->last_seen = now;
    __sync_fetch_and_add(&side->packets, 1);
    __sync_fetch_and_add(&side->bytes, packet->headers.length);
}
