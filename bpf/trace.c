// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// `dpctl trace`: what would become of a new flow. The agent runs `trace` on a `struct trace_request`. It is
// never attached, and writes no pinned map. It decides and judges with the same functions as the stages.
//
// It is compiled by itself, on the first trace, since a second `decide` would add half a second to each
// start.
#define BPF_LICENSE GPL

#include "lib/decide.h"
#include "lib/policy.h"

// Makes up the first packet of the requested flow.
INLINE void begin_request(struct packet_context *packet, const struct trace_request *request)
{
    packet->hook = request->hook;
    packet->headers = (struct headers){
        .tuple = request->tuple,
        .network_offset = ETH_HLEN,
        .content = CONTENT_PORTS,
        .tcp_flags = request->tuple.protocol == IPPROTO_TCP ? TCP_SYN : 0,
    };
    packet->headers.tuple.origin = origin_at(request->hook);
}

// Adds policy's verdicts to the plan that `decide` has made.
INLINE void add_policy(struct packet_context *packet, const struct settings *settings,
                       const struct trace_request *request)
{
    struct plan *plan = &packet->plan;
    plan->standing = is_exempt(plan, request->from_socket) ? STANDING_EXEMPT : STANDING_JUDGED;
    prepare_policy_for_plan(packet);
    packet->patterns[0] = request->pattern;
    if (READ_ONCE(plan->standing) == STANDING_JUDGED && evaluate_policy(packet, settings))
        set_verdict(plan, VERDICT_DROP, DROP_POLICY_DENIED);
}

// Writes the plan into the request. TC_ACT_SHOT says that it has.
int trace(struct __sk_buff *skb)
{
    struct packet_context *packet = get_packet_context();
    struct settings *settings = get_settings();
    struct trace_request *request = header_at(skb, 0, struct trace_request);
    if (!packet || !settings || !request)
        return TC_ACT_OK;
    begin_request(packet, request);
    read_clock(packet, settings);
    decide_backend(skb, packet);
    if (READ_ONCE(packet->plan.to_service) && !is_unspecified(&request->backend)) {
        packet->plan.translated.destination = request->backend;
        packet->plan.translated.destination_port = request->backend_port;
    }
    decide_path(skb, packet, settings);
    if (READ_ONCE(packet->plan.verdict) == VERDICT_TRACK)
        add_policy(packet, settings, request);
    bpf_skb_store_bytes(skb, offsetof(struct trace_request, plan), &packet->plan, sizeof(packet->plan), 0);
    return TC_ACT_SHOT;
}
