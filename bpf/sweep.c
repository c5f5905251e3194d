// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// Frees the slots of flows that have ended. The agent runs this; while it is down, new flows still
// reclaim the slots that they need.
#include "lib/flow.h"

INLINE bool sweep_slot(u32 slot, const struct settings *settings, u64 now)
{
    struct flow *flow = flow_at(slot);
    if (!flow)
        return false;
    struct flow_reference reference = {.slot = slot, .serial = READ_ONCE(flow->serial)};
    if (READ_ONCE(flow->state) != SLOT_LIVE)
        return false;
    if (!has_expired(flow, settings, now) && !has_lost_pod(flow))
        return true;
    end_flow(flow, &reference);
    return false;
}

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
