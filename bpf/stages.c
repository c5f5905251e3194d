// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// What the hooks hand on by tail call. Each stage is compiled and verified once, for all hooks.
#include "lib/answer.h"
#include "lib/dns.h"
#include "lib/fragment.h"
#include "lib/icmp.h"
#include "lib/open.h"
#include "lib/policy.h"

#define RESEND_PAUSE (2 * SECOND) // TCP has waited for some six seconds when its pauses get this long

// What we cannot read never reaches or leaves a pod. Elsewhere it is the node's own affair.
INLINE int give_up(const struct work *work, enum drop_reason reason)
{
    return at_pod(work) ? discard(reason) : PASS;
}

// Where the hooks of an earlier load hand their packets in.
int take_over(struct __sk_buff *skb)
{
    struct work *work = get_work();
    struct settings *settings = get_settings();
    if (!work || !settings)
        return discard(DROP_INTERNAL);
    begin(work, settings, skb->cb[0], skb->cb[1]);
    return go_to(skb, STAGE_UNUSUAL);
}

// A pod's only neighbour is its node, whose stack routes what is for another address, whatever its type.
INLINE bool goes_beyond_node(const struct work *work)
{
    const address_t *destination = &work->headers.tuple.destination;
    return work->hook == HOOK_FROM_POD && !is_ipv6_multicast(destination) &&
           !is_ipv6_link_local(destination) && place_of(destination, true) != PLACE_THIS_NODE;
}

// Parses anything. The hooks themselves parse only plain TCP and UDP.
int stage_unusual(struct __sk_buff *skb)
{
    struct work *work = get_work();
    if (!work)
        return discard(DROP_INTERNAL);
    if (skb->protocol == bpf_htons(ETH_P_ARP))
        return PASS;
    if (skb->protocol != bpf_htons(ETH_P_IP) && skb->protocol != bpf_htons(ETH_P_IPV6))
        return give_up(work, DROP_UNSUPPORTED_PROTOCOL);

    struct headers *headers = &work->headers;
    // An SCTP super-packet has its headers at hand, and pulling would cut into the first of its packets.
    if (skb->gso_size != GSO_BY_FRAGS)
        bpf_skb_pull_data(skb, skb->len < MAX_HEADERS ? skb->len : MAX_HEADERS);
    if (!parse_outer_ip(skb, headers) || !skip_extension_headers(skb, headers) ||
        !parse_transport(skb, headers, false) || !holds_transport(headers, transport_size(headers)))
        return give_up(work, DROP_MALFORMED);

    bool discovery = READ_ONCE(headers->content) == CONTENT_NEIGHBOUR_DISCOVERY;
    if (discovery && (is_ipv6_link_local(&headers->tuple.source) || is_unspecified(&headers->tuple.source)))
        return PASS;
    if (is_spoofed(skb, work))
        return drop(skb, work, DROP_SPOOFED_SOURCE);
    if (discovery) {
        if (!goes_beyond_node(work))
            return PASS;
        headers->content = CONTENT_OPAQUE;
    }
    if (READ_ONCE(headers->content) == CONTENT_ICMP_ERROR)
        return go_to(skb, STAGE_ICMP_ERROR);
    if (headers->fragment != NOT_A_FRAGMENT)
        share_fragment_ports(work);
    return go_to(skb, find_flow(&headers->tuple, &work->flow) ? STAGE_REVIEW : STAGE_DECIDE);
}

int stage_icmp_error(struct __sk_buff *skb)
{
    struct work *work = get_work();
    struct settings *settings = get_settings();
    return work && settings ? relay_icmp_error(skb, work, settings) : discard(DROP_INTERNAL);
}

// The address that it is masqueraded to has gone, or the stack now routes it out of another link.
INLINE bool has_lost_address(struct __sk_buff *skb, const struct work *work, const struct flow *flow)
{
    if (!flow->masqueraded || work->flow.side)
        return false;
    const struct hop *hop = &flow->sides[0].hop;
    const struct tuple *reply = &flow->sides[1].key;
    return (hop->kind == HOP_CONTINUE && hop->ifindex != skb->ifindex) ||
           place_of(&reply->destination, reply->ipv6) != PLACE_THIS_NODE;
}

INLINE enum end_reason reason_to_end(struct __sk_buff *skb, struct work *work,
                                     const struct settings *settings, struct flow *flow)
{
    bool opening = is_opening(&work->headers);
    if ((opening && is_closed(flow)) || has_expired(flow, settings, work->now))
        return END_TIMEOUT;
    if (has_lost_pod(flow))
        return END_POD_REMOVED;
    if (has_lost_address(skb, work, flow))
        return END_ADDRESS_CHANGED;
    // An open connection keeps its backend. A UDP flow follows the Service when the client speaks.
    bool may_move = work->flow.side == 0 && work->hook != HOOK_TO_POD &&
                    (opening || work->headers.tuple.protocol == IPPROTO_UDP);
    return may_move && !follows_service(skb, flow) ? END_BACKEND_CHANGED : END_OPEN;
}

// A connection that might have predated its frontend resends in vain. So it was the Service's after all.
INLINE bool has_no_server(const struct work *work, const struct flow *flow)
{
    const struct side *client = &flow->sides[0];
    if (flow->to_service | flow->saw_syn | flow->sides[1].packets | work->flow.side ||
        client->key.protocol != IPPROTO_TCP)
        return false;
    u32 end = sequence_end(&work->headers);
    return end != work->headers.sequence && (s32)(end - client->next_sequence) <= 0 &&
           (s64)(work->now - flow->last_seen) > (s64)RESEND_PAUSE && find_frontend(&client->key);
}

// Checks that a known flow is still right, once an epoch and direction.
int stage_review(struct __sk_buff *skb)
{
    struct work *work = get_work();
    struct settings *settings = get_settings();
    struct flow *flow = work ? flow_at(work->flow.slot) : NULL;
    if (!flow || !settings)
        return discard(DROP_INTERNAL);
    if (is_spoofed(skb, work))
        return drop(skb, work, DROP_SPOOFED_SOURCE);
    enum end_reason reason = reason_to_end(skb, work, settings, flow);
    if (reason != END_OPEN) {
        end_flow(flow, &work->flow, reason);
        return go_to(skb, STAGE_DECIDE);
    }
    if (has_no_server(work, flow))
        return refuse(skb, work, DROP_NO_FLOW);
    if (flow->to_service && flow->translated && !work->flow.side && has_yet_to_detour(skb, work, settings))
        return begin_detour(skb, work);
    refresh_hop_to_pod(own_side(flow, &work->flow), other_side(flow, &work->flow));
    if (flow->standing == STANDING_EXEMPT || !is_ours_to_judge(settings, &flow->sides[0].hop))
        return go_to(skb, STAGE_DELIVER);
    put_flow_on_trial(work, flow);
    return go_to(skb, STAGE_JUDGE);
}

INLINE int finish_trace(struct __sk_buff *skb, struct plan *plan)
{
    bpf_skb_store_bytes(skb, offsetof(struct trace_request, plan), plan, sizeof(*plan), 0);
    return TC_ACT_SHOT;
}

// A Service whose backend is the very address and port that were dialled needs nothing of us.
INLINE bool would_skip_rules(const struct work *work)
{
    const struct plan *plan = &work->plan;
    return plan->to_service &&
           (plan->verdict != VERDICT_TRACK || !same_ends(&plan->translated, &work->headers.tuple));
}

// Decides on a packet that has no flow.
int stage_decide(struct __sk_buff *skb)
{
    struct work *work = skb->tc_index == TRACED ? get_trace_work() : get_work();
    struct settings *settings = get_settings();
    if (!work || !settings)
        return discard(DROP_INTERNAL);
    struct plan *plan = &work->plan;
    if (skb->tc_index != TRACED)
        try_previous(skb, work, &work->headers.tuple);
    work->search.failures = 0;
    decide(skb, work, settings);
    if (skb->tc_index != TRACED && has_yet_to_detour(skb, work, settings) && would_skip_rules(work))
        return begin_detour(skb, work);
    if (READ_ONCE(plan->verdict) == VERDICT_TRACK) {
        plan->standing = is_exempt(skb, work) ? STANDING_EXEMPT : STANDING_JUDGED;
        if (READ_ONCE(plan->standing) == STANDING_JUDGED &&
            (skb->tc_index == TRACED || is_ours_to_judge(settings, &plan->hop))) {
            put_plan_on_trial(work);
            return go_to(skb, STAGE_JUDGE);
        }
    }
    if (skb->tc_index == TRACED)
        return finish_trace(skb, plan);
    switch (READ_ONCE(plan->verdict)) {
    case VERDICT_IGNORE:
        return PASS;
    case VERDICT_DROP:
        return drop(skb, work, plan->reason);
    case VERDICT_REFUSE:
        return is_spoofed(skb, work) ? drop(skb, work, DROP_SPOOFED_SOURCE) : refuse(skb, work, plan->reason);
    }
    return go_to(skb, STAGE_MAKE_ROOM);
}

// Applies policy to a planned flow, or again to a known one. A known flow that is denied stays in the
// table while it has packets, or its server's next packet would open it the other way round.
int stage_judge(struct __sk_buff *skb)
{
    struct work *work = skb->tc_index == TRACED ? get_trace_work() : get_work();
    struct settings *settings = get_settings();
    if (!work || !settings)
        return discard(DROP_INTERNAL);
    struct plan *plan = &work->plan;
    bool audits = settings->audits;
    judge(work, settings->policy_edition, audits);
    bool denied =
        !audits && (plan->rulings[DIRECTION_EGRESS].denies | plan->rulings[DIRECTION_INGRESS].denies);
    if (skb->tc_index == TRACED) {
        if (denied)
            conclude(plan, VERDICT_DROP, DROP_POLICY_DENIED);
        return finish_trace(skb, plan);
    }
    report_ruling(work, DIRECTION_EGRESS, audits);
    report_ruling(work, DIRECTION_INGRESS, audits);
    struct flow *flow = work->reviewing ? flow_at(work->flow.slot) : NULL;
    if (flow && still_holds(flow, &work->flow)) {
        flow->sides[0].audited = audits && plan->audited[DIRECTION_EGRESS];
        flow->sides[1].audited = audits && plan->audited[DIRECTION_INGRESS];
        if (denied)
            flow->last_seen = work->now;
    }
    if (denied)
        return discard(DROP_POLICY_DENIED);
    return go_to(skb, work->reviewing ? STAGE_DELIVER : STAGE_MAKE_ROOM);
}

// Opening a flow takes four stages. As one, older verifiers would walk each once for every way
// through the one before.
int stage_make_room(struct __sk_buff *skb)
{
    struct work *work = get_work();
    struct settings *settings = get_settings();
    if (!work || !settings)
        return discard(DROP_INTERNAL);
    struct search *search = &work->search;
    search->share = share_of(work->plan.client_pod, &work->headers.tuple.source);
    if (make_room(work, settings))
        return go_to(skb, STAGE_FILL);
    bool is_past_share = !(READ_ONCE(search->is_within_share) | READ_ONCE(search->is_crowded));
    // A client's closed flows count until they are swept, and a small one's take long to find. The largest
    // client's are everywhere, so it is refused after one search.
    if (!(is_past_share & READ_ONCE(search->holds_most)) && ++search->failures < SLOT_SEARCHES)
        return go_to(skb, STAGE_MAKE_ROOM);
    if (is_nodes_own(work))
        return PASS;
    if (is_past_share)
        note_past_share(&work->headers.tuple.source);
    return drop(skb, work, DROP_FLOW_TABLE_FULL);
}

int stage_fill(struct __sk_buff *skb)
{
    struct work *work = get_work();
    struct flow *flow = work ? flow_at(work->flow.slot) : NULL;
    if (!flow)
        return discard(DROP_INTERNAL);
    fill_slot(work, flow);
    return go_to(skb, STAGE_COMMIT);
}

int stage_commit(struct __sk_buff *skb)
{
    struct work *work = get_work();
    struct settings *settings = get_settings();
    struct flow *flow = work ? flow_at(work->flow.slot) : NULL;
    if (!flow || !settings)
        return discard(DROP_INTERNAL);
    enum attempt attempt = reserve_port(skb, work, settings, flow);
    if (attempt == KEY_TAKEN && has_ports_to_try(work))
        return go_to(skb, STAGE_COMMIT);
    if (commit(skb, work, flow, attempt))
        return go_to(skb, STAGE_DELIVER);
    return is_nodes_own(work) ? PASS : drop(skb, work, DROP_PORTS_EXHAUSTED);
}

// Its route has moved to a link where its source gets no answer. An open connection waits for the way back.
INLINE bool needs_new_source(struct work *work, const struct flow *flow)
{
    if (!flow->masqueraded || work->flow.side ||
        (work->headers.tuple.protocol != IPPROTO_UDP && flow->sides[1].packets))
        return false;
    const struct tuple *reply = &flow->sides[1].key;
    address_t *source = source_on(flow->sides[0].hop.ifindex, &reply->source, reply->ipv6);
    return source && !same_address(&reply->destination, source);
}

// Keeps packets entering the stack by the right link: the one that the node's own leave by, and never
// the detour or one that has gone.
INLINE void refresh_entrance(struct __sk_buff *skb, struct work *work, const struct settings *settings,
                             struct side *side, struct side *other)
{
    if (work->hook == HOOK_TO_UPLINK && other->hop.kind == HOP_REINJECT && !work->flow.side) {
        struct link *link = find_link(skb->ifindex);
        if (link)
            other->hop = hop_into_stack(skb->ifindex, link);
    }
    if (side->hop.kind == HOP_REINJECT ? !find_link(side->hop.ifindex)
                                       : side->hop.kind == HOP_CONTINUE && is_on_detour(skb, settings))
        enter_by_route(skb, work, side, other);
}

// Delivers a packet of a new or reviewed flow.
int stage_deliver(struct __sk_buff *skb)
{
    struct work *work = get_work();
    struct settings *settings = get_settings();
    struct flow *flow = work ? flow_at(work->flow.slot) : NULL;
    if (!flow || !settings)
        return discard(DROP_INTERNAL);
    struct side *side = own_side(flow, &work->flow), *other = other_side(flow, &work->flow);
    follow_client(skb, work, settings, flow);
    refresh_entrance(skb, work, settings, side, other);
    u32 former_link = side->hop.ifindex;
    enum route route = refresh_hop(skb, work, side, other);
    const struct tuple *detoured = reply_by_detour(work, settings, flow);
    if (route == ROUTE_NONE && !detoured)
        return drop(skb, work, DROP_NO_ROUTE);
    if (former_link && former_link != side->hop.ifindex && needs_new_source(work, flow)) {
        end_flow(flow, &work->flow, END_ADDRESS_CHANGED);
        return go_to(skb, STAGE_DECIDE);
    }
    // DNS replies and flows on the detour always come this way, and others until their next hop has a MAC.
    if (work->flow.side && is_pods_dns_query(&flow->sides[0].key))
        copy_dns_reply(skb, work, &flow->sides[0]);
    else if (route == ROUTE_COMPLETE && !detoured && !side->detoured)
        side->reviewed = work->epoch;
    int action =
        deliver(skb, work, work->headers.tuple.origin, flow, detoured ? detoured : &other->key, !detoured);
    return note_if_detoured(skb, detoured, action);
}

int stage_drop(struct __sk_buff *skb)
{
    struct work *work = get_work();
    if (!work)
        return discard(DROP_INTERNAL);
    count_drop(work->reason);
    report_drop(work);
    return work->answers ? go_to(skb, STAGE_ANSWER) : TC_ACT_SHOT;
}

int stage_answer(struct __sk_buff *skb)
{
    struct work *work = get_work();
    struct settings *settings = get_settings();
    return work && settings ? answer(skb, work, settings) : discard(DROP_INTERNAL);
}

// Answers a pod's query from the cache, or lets it go on as any other packet.
int stage_dns_query(struct __sk_buff *skb)
{
    struct work *work = get_work();
    if (!work)
        return discard(DROP_INTERNAL);
    if (is_spoofed(skb, work))
        return drop(skb, work, DROP_SPOOFED_SOURCE);
    struct dns_answer *cached = skips_dns_cache(skb->ifindex) ? NULL : look_up_dns(skb, work);
    if (cached)
        return become_dns_answer(skb, work, cached) ? send_back(skb, &work->headers) : discard(DROP_INTERNAL);
    return go_to(skb, find_flow(&work->headers.tuple, &work->flow) ? STAGE_REVIEW : STAGE_DECIDE);
}
