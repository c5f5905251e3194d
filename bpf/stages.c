// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// The stages: programs that the hooks reach by tail call when the fast path is not enough. Each is compiled
// and verified once, for all hooks. A new flow passes decide, policy, allocate, fill, commit and deliver.
#include "lib/answer.h"
#include "lib/dns.h"
#include "lib/dns_reply.h"
#include "lib/fragment.h"
#include "lib/icmp.h"
#include "lib/commit.h"
#include "lib/policy.h"
#include "lib/revalidate.h"
#include "lib/sctp.h"

// Disposes of a packet that we cannot parse. It must never reach or leave a pod, but on other links it is
// left to the node's stack.
INLINE int drop_if_at_pod(const struct packet_context *packet, enum drop_reason reason)
{
    return at_pod(packet) ? drop_unrecorded(reason) : PASS;
}

// Takes in the packets of an earlier load's hooks, until those have been replaced.
int take_over(struct __sk_buff *skb)
{
    struct packet_context *packet = get_packet_context();
    struct settings *settings = get_settings();
    if (!packet || !settings)
        return drop_unrecorded(DROP_INTERNAL);
    begin_packet(packet, settings, skb->cb[0], skb->cb[1]);
    return go_to(skb, STAGE_SLOW_PARSE);
}

// Whether a pod's neighbour discovery packet is addressed past its node. The stack would route it like any
// other packet, so it needs a flow and policy.
INLINE bool goes_beyond_node(const struct packet_context *packet)
{
    const address_t *destination = &packet->headers.tuple.destination;
    return packet->hook == HOOK_FROM_POD && !is_ipv6_multicast(destination) &&
           !is_ipv6_link_local(destination) && place_of(destination, true) != PLACE_THIS_NODE;
}

// Parses what `fast_parse` does not: ICMP, SCTP, fragments, extension headers, and headers that must first be
// pulled into the linear data.
int stage_slow_parse(struct __sk_buff *skb)
{
    struct packet_context *packet = get_packet_context();
    struct settings *settings = get_settings();
    if (!packet || !settings)
        return drop_unrecorded(DROP_INTERNAL);
    if (skb->protocol == bpf_htons(ETH_P_ARP))
        return PASS;
    if (skb->protocol != bpf_htons(ETH_P_IP) && skb->protocol != bpf_htons(ETH_P_IPV6))
        return drop_if_at_pod(packet, DROP_UNSUPPORTED_PROTOCOL);

    struct headers *headers = &packet->headers;
    packet->sctp.patched_change = 0;
    // An SCTP GSO packet has its headers in the linear data, and pulling would cut into the first of its
    // packets.
    if (skb->gso_size != GSO_BY_FRAGS)
        bpf_skb_pull_data(skb, skb->len < MAX_HEADERS ? skb->len : MAX_HEADERS);
    if (!parse_outer_ip(skb, headers) || !skip_extension_headers(skb, headers) ||
        !parse_transport(skb, headers, false) || !holds_transport(headers, transport_size(headers)))
        return drop_if_at_pod(packet, DROP_MALFORMED);

    bool discovery = READ_ONCE(headers->content) == CONTENT_NEIGHBOUR_DISCOVERY;
    if (discovery && (is_ipv6_link_local(&headers->tuple.source) || is_unspecified(&headers->tuple.source)))
        return PASS;
    if (is_spoofed(skb, packet))
        return drop(skb, packet, DROP_SPOOFED_SOURCE);
    if (packet->hook == HOOK_FROM_UPLINK && arrives_unencrypted(skb, packet, settings))
        return drop(skb, packet, DROP_UNENCRYPTED);
    if (discovery) {
        if (!goes_beyond_node(packet))
            return PASS;
        headers->content = CONTENT_OPAQUE;
    }
    if (READ_ONCE(headers->content) == CONTENT_ICMP_ERROR)
        return go_to(skb, STAGE_ICMP_ERROR);
    if (headers->fragment != NOT_A_FRAGMENT)
        share_fragment_ports(packet);
    return go_to(skb, find_flow(&headers->tuple, &packet->flow) ? STAGE_REVALIDATE : STAGE_DECIDE);
}

int stage_icmp_error(struct __sk_buff *skb)
{
    struct packet_context *packet = get_packet_context();
    struct settings *settings = get_settings();
    return packet && settings ? relay_icmp_error(skb, packet, settings) : drop_unrecorded(DROP_INTERNAL);
}

INLINE int judge_or_deliver(struct __sk_buff *skb, struct packet_context *packet,
                            const struct settings *settings, const struct flow *flow)
{
    if (flow->standing == STANDING_EXEMPT || !needs_policy_here(settings, &flow->sides[ORIGINAL].hop))
        return go_to(skb, STAGE_DELIVER);
    prepare_policy_for_flow(packet, flow);
    return go_to(skb, STAGE_POLICY);
}

// Checks that a known flow is still right, once an epoch and direction.
int stage_revalidate(struct __sk_buff *skb)
{
    struct packet_context *packet = get_packet_context();
    struct settings *settings = get_settings();
    struct flow *flow = packet ? flow_at(packet->flow.slot) : NULL;
    if (!flow || !settings)
        return drop_unrecorded(DROP_INTERNAL);
    if (is_spoofed(skb, packet))
        return drop(skb, packet, DROP_SPOOFED_SOURCE);
    enum end_reason reason = reason_to_end(skb, packet, settings, flow);
    if (reason != END_OPEN) {
        end_flow(flow, &packet->flow, reason);
        return go_to(skb, STAGE_DECIDE);
    }
    if (has_no_server(packet, flow))
        return refuse(skb, packet, DROP_NO_FLOW);
    if (flow->to_service && flow->translated && !is_reply(packet) && has_yet_to_detour(skb, packet, settings))
        return begin_detour(skb, packet);
    refresh_hop_to_pod(own_side(flow, &packet->flow), other_side(flow, &packet->flow));
    struct side *client = &flow->sides[ORIGINAL];
    if (is_reply(packet) && is_pods_dns(&client->key) &&
        is_taught_by(packet, client->pod, &client->key, false))
        return go_to(skb, STAGE_DNS_REPLY);
    return judge_or_deliver(skb, packet, settings, flow);
}

// Whether the plan would keep a Service's packet from the operator's netfilter rules. It would not if the
// backend is the very address and port that were dialled, since the packet then goes on unchanged.
INLINE bool would_skip_rules(const struct packet_context *packet)
{
    const struct plan *plan = &packet->plan;
    return plan->to_service &&
           (plan->verdict != VERDICT_TRACK || !same_ends(&plan->translated, &packet->headers.tuple));
}

// Sends the packet on to the stage that its plan calls for.
INLINE int act_on_plan(struct __sk_buff *skb, struct packet_context *packet, const struct settings *settings)
{
    struct plan *plan = &packet->plan;
    packet->search.failures = 0;
    if (has_yet_to_detour(skb, packet, settings) && would_skip_rules(packet))
        return begin_detour(skb, packet);
    if (READ_ONCE(plan->verdict) == VERDICT_TRACK) {
        plan->standing = is_exempt(plan, is_sent_by_node(skb, packet)) ? STANDING_EXEMPT : STANDING_JUDGED;
        if (READ_ONCE(plan->standing) == STANDING_JUDGED && needs_policy_here(settings, &plan->hop)) {
            prepare_policy_for_plan(packet);
            return go_to(skb, STAGE_POLICY);
        }
    }
    switch (READ_ONCE(plan->verdict)) {
    case VERDICT_IGNORE:
        return PASS;
    case VERDICT_DROP:
        return drop(skb, packet, plan->reason);
    case VERDICT_REFUSE:
        return is_spoofed(skb, packet) ? drop(skb, packet, DROP_SPOOFED_SOURCE)
                                       : refuse(skb, packet, plan->reason);
    }
    return go_to(skb, STAGE_ALLOCATE);
}

// Plans the flow of a packet that has none.
int stage_decide(struct __sk_buff *skb)
{
    struct packet_context *packet = get_packet_context();
    struct settings *settings = get_settings();
    if (!packet || !settings)
        return drop_unrecorded(DROP_INTERNAL);
    migrate_if_previous(skb, packet, &packet->headers.tuple);
    decide(skb, packet, settings);
    return act_on_plan(skb, packet, settings);
}

// Applies policy to a planned flow, or again to a known one. A known flow that is denied stays in the
// table while it has packets, or its server's next packet would open it the other way round.
int stage_policy(struct __sk_buff *skb)
{
    struct packet_context *packet = get_packet_context();
    struct settings *settings = get_settings();
    if (!packet || !settings)
        return drop_unrecorded(DROP_INTERNAL);
    struct plan *plan = &packet->plan;
    bool denied = evaluate_policy(packet, settings);
    report_denial(packet, DIRECTION_EGRESS);
    report_denial(packet, DIRECTION_INGRESS);
    struct flow *flow = packet->revalidating ? flow_at(packet->flow.slot) : NULL;
    if (flow && is_same_flow(flow, &packet->flow)) {
        flow->sides[ORIGINAL].audited = plan->audited[DIRECTION_EGRESS];
        flow->sides[REPLY].audited = plan->audited[DIRECTION_INGRESS];
        flow->pattern = plan->pattern ?: flow->pattern;
        flow->allowing_rule = plan->allowing_rule ?: flow->allowing_rule;
        if (denied)
            flow->last_seen = packet->now;
    }
    if (denied)
        return drop_unrecorded(DROP_POLICY_DENIED);
    return go_to(skb, packet->revalidating ? STAGE_DELIVER : STAGE_ALLOCATE);
}

// Finds a slot for a planned flow. This is the first of four stages that open it. As one program, older
// verifiers would walk each part once for every path through the part before.
int stage_allocate(struct __sk_buff *skb)
{
    struct packet_context *packet = get_packet_context();
    struct settings *settings = get_settings();
    if (!packet || !settings)
        return drop_unrecorded(DROP_INTERNAL);
    struct search *search = &packet->search;
    search->share = share_of(packet->plan.client_pod, &packet->headers.tuple.source);
    if (allocate_slot(packet, settings))
        return go_to(skb, STAGE_FILL);
    bool is_past_share = !(READ_ONCE(search->is_within_share) | READ_ONCE(search->is_crowded));
    // Search again, since a client's closed flows count against its share until they are swept, and a small
    // client's are hard to find. The largest client holds so many slots that one search is enough.
    if (!(is_past_share & READ_ONCE(search->holds_most)) && ++search->failures < SLOT_SEARCHES)
        return go_to(skb, STAGE_ALLOCATE);
    if (is_nodes_own(packet))
        return PASS;
    if (is_past_share)
        note_past_share(&packet->headers.tuple.source);
    return drop(skb, packet, DROP_FLOW_TABLE_FULL);
}

// Writes the plan into the slot.
int stage_fill(struct __sk_buff *skb)
{
    struct packet_context *packet = get_packet_context();
    struct flow *flow = packet ? flow_at(packet->flow.slot) : NULL;
    if (!flow)
        return drop_unrecorded(DROP_INTERNAL);
    fill_slot(packet, flow);
    return go_to(skb, STAGE_COMMIT);
}

// Reserves a source port and puts the flow in force. It calls itself to try further ports.
int stage_commit(struct __sk_buff *skb)
{
    struct packet_context *packet = get_packet_context();
    struct settings *settings = get_settings();
    struct flow *flow = packet ? flow_at(packet->flow.slot) : NULL;
    if (!flow || !settings)
        return drop_unrecorded(DROP_INTERNAL);
    enum attempt attempt = reserve_port(skb, packet, settings, flow);
    if (attempt == KEY_TAKEN && has_ports_to_try(packet))
        return go_to(skb, STAGE_COMMIT);
    if (commit(skb, packet, flow, attempt))
        return go_to(skb, STAGE_DELIVER);
    return is_nodes_own(packet) ? PASS : drop(skb, packet, DROP_PORTS_EXHAUSTED);
}

// Delivers a packet of a new or revalidated flow, and lets the following ones take the fast path.
int stage_deliver(struct __sk_buff *skb)
{
    struct packet_context *packet = get_packet_context();
    struct settings *settings = get_settings();
    struct flow *flow = packet ? flow_at(packet->flow.slot) : NULL;
    if (!flow || !settings)
        return drop_unrecorded(DROP_INTERNAL);
    struct side *side = own_side(flow, &packet->flow), *other = other_side(flow, &packet->flow);
    if (must_strip_gre(skb->cb[1], &side->hop))
        return strip_gre(skb);
    record_client_path(skb, packet, settings, flow);
    refresh_reinject_hop(skb, packet, settings, side, other);
    u32 former_link = side->hop.ifindex;
    enum route route = refresh_hop(skb, packet, side, other);
    const struct tuple *detoured = reply_by_detour(packet, settings, flow);
    if (route == ROUTE_NONE && !detoured)
        return drop(skb, packet, DROP_NO_ROUTE);
    if (former_link && former_link != side->hop.ifindex && needs_new_source(packet, flow)) {
        end_flow(flow, &packet->flow, END_ADDRESS_CHANGED);
        return go_to(skb, STAGE_DECIDE);
    }
    const struct tuple *reply = detoured ? detoured : &other->key;
    if (needs_crc_patch(packet, reply))
        return go_to(skb, STAGE_SCTP_CRC);
    // Setting `valid_epoch` opens the fast path for this epoch. It stays shut for DNS replies, for flows on
    // the detour, and until the next hop's MAC is known.
    if (is_reply(packet) && is_pods_dns(&flow->sides[ORIGINAL].key)) {
        if (flow->sides[ORIGINAL].key.protocol == IPPROTO_UDP)
            copy_dns_reply(skb, packet, &flow->sides[ORIGINAL]);
    } else if (route == ROUTE_COMPLETE && !detoured && !side->detoured) {
        side->valid_epoch = packet->epoch;
    }
    int action = deliver(skb, packet, packet->headers.tuple.origin, flow, reply, !detoured);
    return tag_if_detoured(skb, detoured, action);
}

int stage_sctp_crc(struct __sk_buff *skb)
{
    struct packet_context *packet = get_packet_context();
    if (!packet)
        return drop_unrecorded(DROP_INTERNAL);
    return patch_crc(skb, packet) ? go_to(skb, STAGE_DELIVER) : drop_unrecorded(DROP_MALFORMED);
}

// Delivers a packet that the node has sent to its own address, and that is too big for its flow's hop. The
// stack forwards the translated packet, and fragments it.
int stage_fragment(struct __sk_buff *skb)
{
    struct packet_context *packet = get_packet_context();
    struct flow *flow = packet ? flow_at(packet->flow.slot) : NULL;
    if (!flow)
        return drop_unrecorded(DROP_INTERNAL);
    struct side *side = own_side(flow, &packet->flow), *other = other_side(flow, &packet->flow);
    record_packet(packet, flow, side, other);
    // This takes the local route off the packet. A redirect would too, but also its right to be fragmented.
    struct bpf_tunnel_key no_tunnel = {};
    if (!rewrite(skb, &packet->headers, &other->key) ||
        bpf_skb_set_tunnel_key(skb, &no_tunnel, offsetof(struct bpf_tunnel_key, tunnel_label), 0))
        return drop_unrecorded(DROP_INTERNAL);
    skb->tc_index = ALREADY_HANDLED;
    return is_same_flow(flow, &packet->flow) ? PASS : drop(skb, packet, DROP_NO_FLOW);
}

// Counts a dropped packet, and writes its flow record.
int stage_drop(struct __sk_buff *skb)
{
    struct packet_context *packet = get_packet_context();
    if (!packet)
        return drop_unrecorded(DROP_INTERNAL);
    if (packet->wants_answer && is_behind_gre(skb->cb[1]))
        return strip_gre(skb);
    count_drop(packet->drop_reason);
    report_drop(packet);
    return packet->wants_answer ? go_to(skb, STAGE_ANSWER) : TC_ACT_SHOT;
}

// Turns a refused packet into a reset or an ICMP error, and sends that back.
int stage_answer(struct __sk_buff *skb)
{
    struct packet_context *packet = get_packet_context();
    struct settings *settings = get_settings();
    return packet && settings ? answer(skb, packet, settings) : drop_unrecorded(DROP_INTERNAL);
}

// Answers a pod's query from the cache, or lets it go on as any other packet.
int stage_dns_query(struct __sk_buff *skb)
{
    struct packet_context *packet = get_packet_context();
    if (!packet)
        return drop_unrecorded(DROP_INTERNAL);
    if (is_spoofed(skb, packet))
        return drop(skb, packet, DROP_SPOOFED_SOURCE);
    struct dns_answer *cached = skips_dns_cache(skb->ifindex) ? NULL : look_up_dns(skb, packet);
    if (!cached)
        return go_to(skb, find_flow(&packet->headers.tuple, &packet->flow) ? STAGE_REVALIDATE : STAGE_DECIDE);
    if (!become_dns_answer(skb, packet, cached))
        return drop_unrecorded(DROP_INTERNAL);
    if (is_taught_by(packet, skb->ifindex, &packet->headers.tuple, true))
        return go_to(skb, STAGE_DNS_REPLY);
    return send_back(skb, &packet->headers);
}

// Learns from a DNS reply of the server's or the cache's, and sends it on. It calls itself for a long one.
int stage_dns_reply(struct __sk_buff *skb)
{
    struct packet_context *packet = get_packet_context();
    if (!packet)
        return drop_unrecorded(DROP_INTERNAL);
    struct reply_reader *reader = &packet->reader;
    if (!reader->calls)
        begin_reading(skb, packet);
    if (!read_some_parts(skb, packet))
        return go_to(skb, STAGE_DNS_REPLY);
    if (reader->from_cache)
        return send_back(skb, &packet->headers);
    if (reader->needs_agent && reader->chain.table)
        copy_pieces(skb, packet);
    struct settings *settings = get_settings();
    struct flow *flow = flow_at(packet->flow.slot);
    return flow && settings ? judge_or_deliver(skb, packet, settings, flow) : drop_unrecorded(DROP_INTERNAL);
}
