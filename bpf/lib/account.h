// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// Accounting: adding what a flow has carried to the sums for the metrics and the service map.
#include "edges.h"
#include "flow.h"
#include "service.h"

#define ANSWER_PATIENCE SECOND // after which an open flow without a reply counts as unanswered

// The number of bits in `value`. It has no branch, since each would double the verifier's paths.
INLINE u64 bit_length(u64 value)
{
    u64 length = 0;
#pragma unroll
    for (int bits = 32; bits; bits /= 2) {
        u64 longer = -(value >> bits);
        asm volatile("%0 s>>= 63" : "+r"(longer));
        length += longer & bits;
        value >>= longer & bits;
    }
    return length + value;
}

INLINE void observe(u32 timing, u64 microseconds)
{
    struct histogram *histogram = timings.lookup(&timing);
    if (!histogram)
        return;
    __sync_fetch_and_add(&histogram->buckets[bit_length(microseconds) & 63], 1);
    __sync_fetch_and_add(&histogram->microseconds, microseconds);
}

INLINE struct traffic *find_or_add_traffic(struct traffic_key *key)
{
    struct traffic *sums = traffic.lookup(key);
    if (sums)
        return sums;
    struct traffic nothing = {};
    traffic.insert(key, &nothing);
    return traffic.lookup(key);
}

INLINE void add_traffic(struct traffic_key *key, const struct traffic *delta)
{
    struct traffic *sums = find_or_add_traffic(key);
    if (!sums) {
        // The map is full, so count it without its Service. The agent keeps such an entry for each kind of
        // client.
        key->frontend = (struct frontend_key){};
        sums = traffic.lookup(key);
    }
    if (!sums)
        return;
    __sync_fetch_and_add(&sums->flows, delta->flows);
#pragma unroll
    for (int side = 0; side < 2; side++) {
        __sync_fetch_and_add(&sums->packets[side], delta->packets[side]);
        __sync_fetch_and_add(&sums->bytes[side], delta->bytes[side]);
    }
}

// What has happened to a flow since it was last accounted.
struct flow_delta {
    struct traffic traffic;
    s64 unanswered;
    u32 retransmits;
    u32 handshake_microseconds;
};

INLINE u32 retransmits_of(const struct flow *flow)
{
    return flow->sides[ORIGINAL].retransmits + flow->sides[REPLY].retransmits;
}

// Whether the server answered the SYN with a reset.
INLINE bool was_refused(const struct flow *flow)
{
    return flow->saw_syn & flow->sides[REPLY].sent_reset & ~flow->confirmed;
}

// 1 if `value` is zero, else 0. It has no branch, since each would double the verifier's paths.
INLINE u64 is_zero(u64 value)
{
    u64 negated = -value;
    asm volatile("" : "+r"(negated));
    return ~(value | negated) >> 63;
}

// Works out the delta and marks it as accounted, unless the slot has left `state`.
INLINE bool take_delta(struct flow *flow, const struct flow_reference *reference, enum slot_state state,
                       bool unanswered, struct flow_delta *delta)
{
    bpf_spin_lock(&flow->lock);
    if (!is_same_flow(flow, reference) || flow->state != state) {
        bpf_spin_unlock(&flow->lock);
        return false;
    }
    u32 handshake = READ_ONCE(flow->handshake_microseconds);
    delta->handshake_microseconds = handshake * (1 - flow->accounted_handshake);
    flow->accounted_handshake = 1 - is_zero(handshake);
    delta->unanswered = unanswered - flow->accounted_unanswered;
    flow->accounted_unanswered = unanswered;
    delta->retransmits = retransmits_of(flow) - flow->accounted_retransmits;
    flow->accounted_retransmits += delta->retransmits;
    delta->traffic.flows = 1 - flow->accounted;
    flow->accounted = 1;
#pragma unroll
    for (int index = 0; index < 2; index++) {
        struct side *side = &flow->sides[index];
        delta->traffic.packets[index] = (u32)(READ_ONCE(side->packets) - side->accounted_packets);
        delta->traffic.bytes[index] = READ_ONCE(side->bytes) - side->accounted_bytes;
        side->accounted_packets += delta->traffic.packets[index];
        side->accounted_bytes += delta->traffic.bytes[index];
    }
    bpf_spin_unlock(&flow->lock);
    return true;
}

INLINE void add_to_traffic(const struct flow *flow, const struct flow_delta *delta)
{
    struct traffic_key key = {.frontend.protocol = flow->sides[ORIGINAL].key.protocol,
                              .client = flow->client};
    if (flow->to_service)
        key.frontend = frontend_key_of(&flow->sides[ORIGINAL].key);
    add_traffic(&key, &delta->traffic);
}

INLINE void add_to_edge(const struct flow *flow, const struct flow_delta *delta, bool has_ended)
{
    const struct side *server = &flow->sides[REPLY];
    struct edge_key key = edge_key_of(&flow->sides[ORIGINAL].key, flow->client);
    key.masqueraded = flow->masqueraded | (1 - is_zero(flow->masquerade_ifindex));
    if (flow->to_service) {
        key.backend = server->key.source;
        key.backend_port = bpf_ntohs(server->key.source_port);
    }
    struct edge_sums *sums = find_or_add_edge(&key);
    if (!sums)
        return;
    __sync_fetch_and_add(&sums->connections, delta->traffic.flows);
    __sync_fetch_and_add(&sums->bytes, delta->traffic.bytes[ORIGINAL] + delta->traffic.bytes[REPLY]);
    __sync_fetch_and_add(&sums->handshakes, 1 - is_zero(delta->handshake_microseconds));
    __sync_fetch_and_add(&sums->handshake_microseconds, delta->handshake_microseconds);
    u64 ended_unanswered = has_ended & is_zero(server->packets), refused = has_ended & was_refused(flow);
    if (delta->unanswered | delta->retransmits | ended_unanswered | refused) {
        __sync_fetch_and_add(&sums->unanswered, delta->unanswered);
        __sync_fetch_and_add(&sums->retransmits, delta->retransmits);
        __sync_fetch_and_add(&sums->ended_unanswered, ended_unanswered);
        __sync_fetch_and_add(&sums->refused, refused);
    }
    note_edge_times(sums, flow->started, flow->last_seen, flow->last_seen & (is_zero(server->packets) - 1));
}

// Adds what the flow has carried since the last time to the sums, if its slot is in `state`. A flow in a busy
// slot has ended.
INLINE void account(struct flow *flow, const struct flow_reference *reference, enum slot_state state,
                    bool unanswered)
{
    struct flow_delta delta;
    if (!take_delta(flow, reference, state, unanswered, &delta))
        return;
    add_to_traffic(flow, &delta);
    add_to_edge(flow, &delta, state == SLOT_BUSY);
    if (delta.handshake_microseconds)
        observe(TIMING_HANDSHAKE, delta.handshake_microseconds);
}

// Accounts for a flow that goes on, if anything has happened to it. A new one waits until it is known whether
// it is answered, so that every connection in the sums is either answered or counted as unanswered.
INLINE void account_live(struct flow *flow, const struct flow_reference *reference, u64 now)
{
    const struct side *client = &flow->sides[ORIGINAL], *server = &flow->sides[REPLY];
    bool unanswered = !server->packets;
    if (unanswered && (s64)(now - flow->started) <= (s64)ANSWER_PATIENCE)
        return;
    if (flow->client != CLIENT_UNREPORTED &&
        ((client->bytes ^ client->accounted_bytes) | (server->bytes ^ server->accounted_bytes) |
         (unanswered ^ flow->accounted_unanswered)))
        account(flow, reference, SLOT_LIVE, unanswered);
}
