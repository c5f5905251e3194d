// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// Migrates flows out of a table of another size or layout. It is compiled, after datapath.c, only when there
// is one. dataplane/ebpf/load/migration.py defines the PREVIOUS_ constants and MIGRATED_FIELDS.

struct previous_flow {
    u8 bytes[PREVIOUS_FLOW_SIZE];
};

BPF_TABLE_PINNED("array", u32, struct previous_flow, previous_flows, PREVIOUS_FLOWS,
                 PIN_FOLDER "/previous_flows");

#if PREVIOUS_EXTRA_FLOWS
BPF_TABLE_PINNED("hash", u32, struct previous_flow, previous_flows_extra, PREVIOUS_EXTRA_FLOWS,
                 PIN_FOLDER "/previous_flows_extra", BPF_F_NO_PREALLOC);
#endif

INLINE struct previous_flow *previous_flow_at(u32 slot)
{
#if PREVIOUS_EXTRA_FLOWS
    if (slot >= PREVIOUS_FLOWS)
        return previous_flows_extra.lookup(&slot);
#endif
    return previous_flows.lookup(&slot);
}

#define COPY(to, from, size) __builtin_memcpy((u8 *)flow + to, previous->bytes + from, size);
#define ZERO(to, size) __builtin_memset((u8 *)flow + to, 0, size);

// Moves a flow's keys from the previous index to ours. A packet and the agent may migrate one flow at once.
// The loser gets false, and still makes sure that both of the winner's keys are in.
INLINE bool index_migrated_flow(struct packet_context *packet, struct flow *flow)
{
    bool won = add_key(&flow->sides[ORIGINAL].key, &packet->flow, ORIGINAL);
    if (find_flow(&flow->sides[ORIGINAL].key, &packet->key_holder))
        add_key(&flow->sides[REPLY].key, &packet->key_holder, REPLY);
    void *index = packet->previous_slot < PREVIOUS_FLOWS ? get_previous_index() : get_previous_extra_index();
    if (index) {
        bpf_map_delete_elem(index, &flow->sides[ORIGINAL].key);
        bpf_map_delete_elem(index, &flow->sides[REPLY].key);
    }
    return won;
}

// Moves the flow in `packet->previous_slot` into our table. False if there is no room for it.
INLINE bool migrate_flow(struct packet_context *packet, const struct settings *settings)
{
    struct previous_flow *previous = previous_flow_at(packet->previous_slot);
    u8 state = previous ? READ_ONCE(previous->bytes[PREVIOUS_STATE_OFFSET]) : SLOT_FREE;
    if (state != SLOT_LIVE && state != SLOT_ENDED)
        return true;
    packet->search.share = NO_SHARE;
    struct flow *flow = allocate_slot(packet, settings) ? flow_at(packet->flow.slot) : NULL;
    if (!flow)
        return false;
    MIGRATED_FIELDS
    count_slot(flow, READ_ONCE(packet->flow.slot), 1);
    if (state == SLOT_ENDED || index_migrated_flow(packet, flow))
        set_state(flow, state);
    else
        free_slot(flow, READ_ONCE(packet->flow.slot));
    previous->bytes[PREVIOUS_STATE_OFFSET] = SLOT_FREE;
    return true;
}

// Migrates the packet's flow, and then has the packet parsed and looked up again.
int stage_migrate(struct __sk_buff *skb)
{
    struct packet_context *packet = get_packet_context();
    struct settings *settings = get_settings();
    if (!packet || !settings)
        return drop_unrecorded(DROP_INTERNAL);
    return migrate_flow(packet, settings) ? go_to(skb, STAGE_SLOW_PARSE)
                                          : drop(skb, packet, DROP_FLOW_TABLE_FULL);
}

// Migrates one slot. The agent repeats this over the whole previous table, and `live` counts the flows that
// did not fit.
int migrate_next(struct __sk_buff *skb)
{
    struct packet_context *packet = get_offline_context();
    struct settings *settings = get_settings();
    struct sweep_request *request = header_at(skb, 0, struct sweep_request);
    if (!packet || !settings || !request)
        return TC_ACT_SHOT;
    read_clock(packet, settings);
    packet->previous_slot = request->next_slot++;
    if (!migrate_flow(packet, settings))
        request->live++;
    return TC_ACT_OK;
}
