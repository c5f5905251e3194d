// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// Reporting flows: records for the log, and sums for the metrics.
#include "decide.h"
#include "flow.h"

#define DROP_MEMORY (10 * SECOND)
#define REMEMBERED_DROPS 1024

struct remembered_drop {
    u64 fingerprint;
    u64 when;
};

BPF_TABLE("array", u32, struct remembered_drop, remembered_drops, REMEMBERED_DROPS);

INLINE void count_loss(u32 cause)
{
    u64 *count = lost_records.lookup(&cause);
    if (count)
        __sync_fetch_and_add(count, 1);
}

INLINE struct flow_record *begin_record(void)
{
    struct flow_record *record = records.ringbuf_reserve(sizeof(*record));
    if (!record)
        count_loss(LOSS_BUFFER_FULL);
    return record;
}

// Submits without waking the agent. It polls, since waking it would cost more than the record.
INLINE void submit_record(struct flow_record *record)
{
    records.ringbuf_submit(record, BPF_RB_NO_WAKEUP);
}

INLINE void describe_ends(struct flow_record *record, const struct tuple *tuple)
{
    *record = (struct flow_record){
        .source = tuple->source,
        .destination = tuple->destination,
        .source_port = bpf_ntohs(tuple->source_port),
        .destination_port = bpf_ntohs(tuple->destination_port),
        .protocol = tuple->protocol,
    };
}

INLINE void describe_flow(struct flow_record *record, const struct flow *flow)
{
    const struct side *client = &flow->sides[ORIGINAL], *server = &flow->sides[REPLY];
    describe_ends(record, &client->key);
    record->started = flow->started;
    record->ended = flow->last_seen;
    record->sent_packets = client->packets;
    record->sent_bytes = client->bytes;
    record->received_packets = server->packets;
    record->received_bytes = server->bytes;
    record->client = flow->client;
    record->end_reason = natural_end(flow, flow->end_reason);
    if (flow->to_service) {
        record->backend = server->key.source;
        record->backend_port = bpf_ntohs(server->key.source_port);
    }
    address_t *source = flow->masquerade_ifindex
                            ? source_on(flow->masquerade_ifindex, &server->key.source, client->key.ipv6)
                            : NULL;
    if (source) {
        record->translated_source = *source;
        record->translated_source_port = bpf_ntohs(flow->masquerade_port);
    } else if (address_difference(&client->key.source, &server->key.destination) |
               (client->key.source_port ^ server->key.destination_port)) {
        record->translated_source = server->key.destination;
        record->translated_source_port = bpf_ntohs(server->key.destination_port);
    }
}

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

// Adds what the flow has carried since the last time to the sums, if its slot is in `state`.
INLINE void account(struct flow *flow, const struct flow_reference *reference, enum slot_state state)
{
    struct traffic_key key = {.frontend.protocol = flow->sides[ORIGINAL].key.protocol,
                              .client = flow->client};
    if (flow->to_service)
        key.frontend = frontend_key_of(&flow->sides[ORIGINAL].key);
    struct traffic delta;
    bpf_spin_lock(&flow->lock);
    if (!is_same_flow(flow, reference) || flow->state != state) {
        bpf_spin_unlock(&flow->lock);
        return;
    }
    u32 handshake = flow->handshake_microseconds;
    if (handshake)
        flow->handshake_microseconds = 0;
    delta.flows = 1 - flow->accounted;
    flow->accounted = 1;
#pragma unroll
    for (int index = 0; index < 2; index++) {
        struct side *side = &flow->sides[index];
        delta.packets[index] = (u32)(READ_ONCE(side->packets) - side->accounted_packets);
        delta.bytes[index] = READ_ONCE(side->bytes) - side->accounted_bytes;
        side->accounted_packets += delta.packets[index];
        side->accounted_bytes += delta.bytes[index];
    }
    bpf_spin_unlock(&flow->lock);
    add_traffic(&key, &delta);
    if (handshake)
        observe(TIMING_HANDSHAKE, handshake);
}

INLINE bool has_unaccounted_traffic(const struct flow *flow)
{
    const struct side *client = &flow->sides[ORIGINAL], *server = &flow->sides[REPLY];
    return flow->client != CLIENT_UNREPORTED &&
           ((client->bytes ^ client->accounted_bytes) | (server->bytes ^ server->accounted_bytes));
}

// Accounts for an ended flow and writes its record. The caller has marked the slot busy.
INLINE void report_end(struct flow *flow, const struct flow_reference *reference)
{
    if (flow->client == CLIENT_UNREPORTED)
        return;
    account(flow, reference, SLOT_BUSY);
    observe(TIMING_DURATION, (flow->last_seen - flow->started) / 1000);
    struct flow_record *record = begin_record();
    if (record) {
        describe_flow(record, flow);
        submit_record(record);
    }
}

// Whether this tuple was dropped for the same reason a moment ago. A client that gets no answer sends again,
// and that needs no second record. Drops with different `variant`s are kept apart.
INLINE bool was_just_dropped(const struct packet_context *packet, const struct tuple *tuple, u8 variant)
{
    const u64 *words = (const u64 *)tuple;
    u64 fingerprint = packet->drop_reason | variant << 8;
#pragma unroll
    for (int index = 0; index < sizeof(struct tuple) / sizeof(*words); index++)
        fingerprint = mix_hash(fingerprint + words[index]);
    u32 place = fingerprint % REMEMBERED_DROPS;
    struct remembered_drop *last = remembered_drops.lookup(&place);
    if (!last)
        return false;
    bool repeated = last->fingerprint == fingerprint && packet->now - last->when < DROP_MEMORY;
    if (!repeated)
        *last = (struct remembered_drop){fingerprint, packet->now};
    return repeated;
}

INLINE struct flow_record *begin_drop_record(struct packet_context *packet, struct tuple *tuple,
                                             bool from_pod)
{
    if (!is_within_rate(&packet->drop_records, DROP_RECORDS_PER_SECOND, packet->now)) {
        count_loss(LOSS_RATE_LIMIT);
        return NULL;
    }
    enum client client = from_pod ? CLIENT_LOCAL : client_at(tuple, place_of(&tuple->source, tuple->ipv6));
    struct flow_record *record = begin_record();
    if (!record)
        return NULL;
    describe_ends(record, tuple);
    record->started = record->ended = bpf_ktime_get_ns();
    record->sent_packets = 1;
    record->sent_bytes = packet->headers.length;
    record->client = client;
    record->drop_reason = packet->drop_reason;
    return record;
}

INLINE void report_drop(struct packet_context *packet)
{
    struct tuple *tuple = &packet->headers.tuple;
    if (was_just_dropped(packet, tuple, 0))
        return;
    struct flow_record *record = begin_drop_record(packet, tuple, packet->hook == HOOK_FROM_POD);
    if (!record)
        return;
    record->outcome = packet->wants_answer ? OUTCOME_REJECTED : OUTCOME_DROPPED;
    submit_record(record);
}
