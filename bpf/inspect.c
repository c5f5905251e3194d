// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// Describes open flows for dpctl. The program is never attached: the agent runs it, and it writes no map.
#include "lib/report.h"

// Fills in the record of a flow that is still open. TC_ACT_OK says that there is one.
int describe_slot(struct __sk_buff *skb)
{
    struct describe_request *request = header_at(skb, 0, struct describe_request);
    struct flow *flow = request ? flow_at(request->slot) : NULL;
    if (!flow || flow->state != SLOT_LIVE || flow->client == CLIENT_UNREPORTED || is_closed(flow))
        return TC_ACT_SHOT;
    describe_flow(&request->record, flow);
    return TC_ACT_OK;
}
