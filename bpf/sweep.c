// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// Accounts for live flows, and reports and frees those that have ended. The agent runs this; while it
// is down, new flows still reclaim the slots that they need.
#include "lib/report.h"
#include "lib/slots.h"

// Accounts for one slot's flow, and frees the slot if the flow has ended. True if the flow goes on.
INLINE bool sweep_slot(u32 slot, const struct settings *settings, u64 now)
{
    struct flow *flow = flow_at(slot);
    if (!flow)
        return false;
    struct flow_reference reference = {.slot = slot, .serial = READ_ONCE(flow->serial)};
    u8 state = READ_ONCE(flow->state);
    if (state == SLOT_FREE || state == SLOT_BUSY)
        return false;
    enum end_reason reason = END_TIMEOUT;
    if (state == SLOT_LIVE && !has_expired(flow, settings, now)) {
        if (!has_lost_pod(flow)) {
            account_live(flow, &reference, now);
            return true;
        }
        reason = END_POD_REMOVED;
    }
    // A closed flow that holds its port is reported now, but keeps its slot until the port may be reused.
    bool stays = reason == END_TIMEOUT && holds_port(flow) && flow->client != CLIENT_UNREPORTED;
    state = stays ? mark_busy(flow, &reference) : take_slot(flow, &reference, reason);
    if (state == SLOT_BUSY)
        return false;
    if (state == SLOT_FREE) {
        set_state(flow, SLOT_FREE);
        return false;
    }
    report_end(flow, &reference);
    if (READ_ONCE(flow->end_reason) == END_OPEN) {
        flow->client = CLIENT_UNREPORTED;
        set_state(flow, SLOT_LIVE);
        return true;
    }
    free_slot(flow, reference.slot);
    return false;
}

// Sweeps the next SWEEP_BATCH slots of a `struct sweep_request`.
int sweep(struct __sk_buff *skb)
{
    struct settings *settings = get_settings();
    struct sweep_request *request = header_at(skb, 0, struct sweep_request);
    if (!settings || !request)
        return TC_ACT_SHOT;
    u64 now = bpf_ktime_get_coarse_ns();
    LOOP (int swept = 0; swept < SWEEP_BATCH; swept++) {
        if (sweep_slot(READ_ONCE(request->next_slot), settings, now))
            request->live++;
        request->next_slot++;
    }
    return TC_ACT_OK;
}
