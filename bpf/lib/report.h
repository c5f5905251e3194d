// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// Reporting flows that have ended or were dropped: their records, and their last part in the sums.
#include "decide.h"
#include "account.h"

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
    record->rule = flow->allowing_rule;
    record->end_reason = natural_end(flow, flow->end_reason);
    record->handshake_microseconds = flow->handshake_microseconds;
    record->flags = was_refused(flow) * RECORD_REFUSED | RECORD_COUNTS_RETRANSMITS;
    u32 retransmits = retransmits_of(flow);
    record->retransmits = retransmits | (is_zero(retransmits >> 16) - 1);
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

// Accounts for an ended flow and writes its record. The caller has marked the slot busy.
INLINE void report_end(struct flow *flow, const struct flow_reference *reference)
{
    if (flow->client == CLIENT_UNREPORTED)
        return;
    account(flow, reference, SLOT_BUSY, is_zero(flow->sides[REPLY].packets));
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

// The edge of a connection that is dropped, or that would be.
INLINE struct edge_key dropped_edge(const struct packet_context *packet, struct tuple *tuple, bool from_pod,
                                    enum outcome outcome)
{
    enum client client = from_pod ? CLIENT_LOCAL : client_at(tuple, place_of(&tuple->source, tuple->ipv6));
    struct edge_key key = edge_key_of(tuple, client);
    key.outcome = outcome;
    key.drop_reason = packet->drop_reason;
    return key;
}

// Writes a dropped connection's record, unless drops come too fast.
INLINE void record_drop(struct packet_context *packet, const struct tuple *tuple, const struct edge_key *edge)
{
    if (!is_within_rate(&packet->drop_records, DROP_RECORDS_PER_SECOND, packet->now)) {
        count_loss(LOSS_RATE_LIMIT);
        return;
    }
    struct flow_record *record = begin_record();
    if (!record)
        return;
    describe_ends(record, tuple);
    record->started = record->ended = bpf_ktime_get_ns();
    record->sent_packets = 1;
    record->sent_bytes = packet->headers.length;
    record->backend = edge->backend;
    record->backend_port = edge->backend_port;
    record->client = edge->client;
    record->outcome = edge->outcome;
    record->drop_reason = edge->drop_reason;
    record->rule = edge->rule;
    submit_record(record);
}

// Records a dropped connection, and counts it in its edge whatever the rate.
INLINE void report_dropped_edge(struct packet_context *packet, const struct tuple *tuple,
                                struct edge_key *edge)
{
    record_drop(packet, tuple, edge);
    struct edge_sums *sums = find_or_add_edge(edge);
    if (!sums)
        return;
    __sync_fetch_and_add(&sums->connections, 1);
    sums->last_started = sums->last_seen = packet->now;
}

INLINE void report_drop(struct packet_context *packet)
{
    struct tuple *tuple = &packet->headers.tuple;
    if (was_just_dropped(packet, tuple, 0))
        return;
    struct edge_key edge = dropped_edge(packet, tuple, packet->hook == HOOK_FROM_POD,
                                        packet->wants_answer ? OUTCOME_REJECTED : OUTCOME_DROPPED);
    report_dropped_edge(packet, tuple, &edge);
}
