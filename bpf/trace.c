// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// `dpctl trace`: what would become of a new flow. The agent runs `trace` on a `struct trace_request`. It is
// never attached, and writes no pinned map.
//
// It borrows `stage_decide`, the only stage that knows of tracing. So it asks the very code that packets run,
// and no second copy of `decide`, the longest function, is compiled at each start.
#include "lib/policy.h"

INLINE bool is_trace(struct __sk_buff *skb)
{
    return skb->tc_index == TRACED;
}

// Makes up the first packet of the requested flow, and hands it to `stage_decide`.
int trace(struct __sk_buff *skb)
{
    struct packet_context *packet = get_offline_context();
    struct settings *settings = get_settings();
    struct trace_request *request = header_at(skb, 0, struct trace_request);
    if (!packet || !settings || !request)
        return TC_ACT_OK;
    packet->hook = request->hook;
    packet->headers = (struct headers){
        .tuple = request->tuple,
        .network_offset = ETH_HLEN,
        .content = request->tuple.protocol == IPPROTO_SCTP ? CONTENT_FIXED_PORTS : CONTENT_PORTS,
        .tcp_flags = request->tuple.protocol == IPPROTO_TCP ? TCP_SYN : 0,
    };
    packet->headers.tuple.origin = origin_at(request->hook);
    read_clock(packet, settings);
    skb->tc_index = TRACED;
    stages.call(skb, STAGE_DECIDE);
    return TC_ACT_OK;
}

// Adds policy's verdicts to the plan that `decide` has made, and writes the plan into the request.
INLINE int finish_trace(struct __sk_buff *skb, struct packet_context *packet, const struct settings *settings)
{
    struct plan *plan = &packet->plan;
    struct trace_request *request = header_at(skb, 0, struct trace_request);
    if (request && READ_ONCE(plan->verdict) == VERDICT_TRACK) {
        plan->standing = is_exempt(plan, request->from_socket) ? STANDING_EXEMPT : STANDING_JUDGED;
        prepare_policy_for_plan(packet);
        if (READ_ONCE(plan->standing) == STANDING_JUDGED &&
            evaluate_policy(packet, settings->policy_edition, settings->audits))
            set_verdict(plan, VERDICT_DROP, DROP_POLICY_DENIED);
    }
    bpf_skb_store_bytes(skb, offsetof(struct trace_request, plan), plan, sizeof(*plan), 0);
    return TC_ACT_SHOT;
}
