// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// Moves flows out of a table of another size or layout. It is compiled, after datapath.c, only when there
// is one. dataplane/ebpf/load/migration.py defines what is known of that table, and CARRIED_FIELDS.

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

// A packet and the agent may carry one flow at once. The loser sees to it that both keys are in.
INLINE bool publish_carried(struct work *work, struct flow *flow)
{
    bool won = add_key(&flow->sides[0].key, &work->flow, 0);
    if (find_flow(&flow->sides[0].key, &work->victim))
        add_key(&flow->sides[1].key, &work->victim, 1);
    void *index = work->previous_slot < PREVIOUS_FLOWS ? get_previous_index() : get_previous_extra_index();
    if (index) {
        bpf_map_delete_elem(index, &flow->sides[0].key);
        bpf_map_delete_elem(index, &flow->sides[1].key);
    }
    return won;
}

// False if there is no room for it.
INLINE bool carry(struct work *work, const struct settings *settings)
{
    struct previous_flow *previous = previous_flow_at(work->previous_slot);
    u8 state = previous ? READ_ONCE(previous->bytes[PREVIOUS_STATE_OFFSET]) : SLOT_FREE;
    if (state != SLOT_LIVE && state != SLOT_ENDED)
        return true;
    work->search.share = NO_SHARE;
    struct flow *flow = make_room(work, settings) ? flow_at(work->flow.slot) : NULL;
    if (!flow)
        return false;
    CARRIED_FIELDS
    count_slot(flow, READ_ONCE(work->flow.slot), 1);
    if (state == SLOT_ENDED || publish_carried(work, flow))
        set_state(flow, state);
    else
        free_slot(flow, READ_ONCE(work->flow.slot));
    previous->bytes[PREVIOUS_STATE_OFFSET] = SLOT_FREE;
    return true;
}

// Carries the flow of the packet in hand, which then starts again.
int stage_carry(struct __sk_buff *skb)
{
    struct work *work = get_work();
    struct settings *settings = get_settings();
    if (!work || !settings)
        return discard(DROP_INTERNAL);
    return carry(work, settings) ? go_to(skb, STAGE_UNUSUAL) : drop(skb, work, DROP_FLOW_TABLE_FULL);
}

// The agent repeats this over the whole previous table. `live` counts the flows that stay behind.
int carry_next(struct __sk_buff *skb)
{
    struct work *work = get_trace_work();
    struct settings *settings = get_settings();
    struct sweep_request *request = header_at(skb, 0, struct sweep_request);
    if (!work || !settings || !request)
        return TC_ACT_SHOT;
    read_clock(work, settings);
    work->previous_slot = request->next_slot++;
    if (!carry(work, settings))
        request->live++;
    return TC_ACT_OK;
}
