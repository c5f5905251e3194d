// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// Network policy. It sees the client's own address, and the server's after a Service's translation.
#include "report.h"
#include "stage.h"

#define KEY_BITS(key) (8 * (sizeof(key) - sizeof(u32)))

// Whether one of the node's own sockets sent the packet. Only such a packet has come in by no link.
INLINE bool is_sent_by_node(struct __sk_buff *skb, const struct packet_context *packet)
{
    return packet->headers.tuple.origin == ORIGIN_STACK && !skb->ingress_ifindex;
}

// Whether policy leaves the flow alone: no local pod is at either end, or the node itself is the client.
INLINE bool is_exempt(const struct plan *plan, bool sent_by_node)
{
    return !(plan->client_pod | plan->server_pod) || sent_by_node;
}

// Whether any pod has rules, and this flow is not one that nftables checks in the stack.
INLINE bool needs_policy_here(const struct settings *settings, const struct hop *hop)
{
    return settings->policy_version && !(settings->stack_judges && hop->kind == HOP_CONTINUE);
}

// This and the next set what STAGE_POLICY reads. The origin is left out, so that the flows on the two sides
// of the stack are reported as one connection.
INLINE void prepare_policy_for_plan(struct packet_context *packet)
{
    packet->dialled = packet->headers.tuple;
    packet->dialled.origin = 0;
    packet->revalidating = false;
}

INLINE void prepare_policy_for_flow(struct packet_context *packet, const struct flow *flow)
{
    struct plan *plan = &packet->plan;
    packet->dialled = flow->sides[ORIGINAL].key;
    packet->dialled.origin = 0;
    packet->revalidating = true;
    plan->translated.destination = flow->sides[REPLY].key.source;
    plan->translated.destination_port = flow->sides[REPLY].key.source_port;
    plan->client_pod = flow->sides[ORIGINAL].pod;
    plan->server_pod = flow->sides[REPLY].pod;
    plan->to_service = flow->to_service;
    plan->audited[DIRECTION_EGRESS] = flow->sides[ORIGINAL].audited;
    plan->audited[DIRECTION_INGRESS] = flow->sides[REPLY].audited;
}

INLINE struct subject *find_subject(u32 ifindex, u32 version)
{
    struct subject_key key = {.ifindex = ifindex, .version = version};
    return ifindex && version ? policy_subjects.lookup(&key) : NULL;
}

// Whether this pod's queries must go to the server, since a cached answer would bypass both ends' rules.
INLINE bool skips_dns_cache(u32 ifindex)
{
    struct settings *settings = get_settings();
    struct subject *subject = settings ? find_subject(ifindex, settings->policy_version) : NULL;
    return subject && subject->skips_dns_cache;
}

// Looks up one local pod's verdict, and leaves it in the plan. If an entry that should be there is missing,
// the flow is denied.
INLINE void look_up_policy(struct packet_context *packet, u32 version, enum direction direction, u32 pod,
                           const address_t *peer)
{
    struct policy_verdict *result = &packet->plan.policy_verdicts[direction];
    *result = (struct policy_verdict){};
    struct subject *subject = find_subject(pod, version);
    u32 ruleset = subject ? subject->rulesets[direction] : 0;
    if (!ruleset)
        return;
    result->denies = true;

    struct class_key address = {KEY_BITS(address), version, packet->dialled.ipv6, *peer};
    u32 *address_class = policy_classes.lookup(&address);
    struct table_key row = {KEY_BITS(row), version, ruleset, address_class ? *address_class : 0};
    u32 *port_table = policy_tables.lookup(&row);
    if (!port_table)
        return;
    struct port_key port = {KEY_BITS(port), version, *port_table, bpf_htons(packet->dialled.protocol),
                            packet->plan.translated.destination_port};
    struct policy_verdict *verdict = policy_rulings.lookup(&port);
    if (verdict)
        *result = *verdict;
}

// Leaves the egress and ingress verdicts in the plan, and returns true if the flow is to be dropped. What
// egress drops never meets the server's rules.
INLINE bool evaluate_policy(struct packet_context *packet, u32 version, bool audits)
{
    struct plan *plan = &packet->plan;
    look_up_policy(packet, version, DIRECTION_EGRESS, plan->client_pod, &plan->translated.destination);
    bool is_dropped = !audits && READ_ONCE(plan->policy_verdicts[DIRECTION_EGRESS].denies);
    look_up_policy(packet, version, DIRECTION_INGRESS, is_dropped ? 0 : plan->server_pod,
                   &packet->dialled.source);
    return !audits &&
           (plan->policy_verdicts[DIRECTION_EGRESS].denies | plan->policy_verdicts[DIRECTION_INGRESS].denies);
}

INLINE void count_denial(u32 rule)
{
    u64 none = 0, *count = denials.lookup(&rule);
    if (!count) {
        denials.insert(&rule, &none);
        count = denials.lookup(&rule);
    }
    if (count)
        __sync_fetch_and_add(count, 1);
}

// Counts and records a denial, if this direction has one. Under audit that is done once for each flow.
INLINE void report_denial(struct packet_context *packet, enum direction direction, bool audits)
{
    struct plan *plan = &packet->plan;
    bool denies = READ_ONCE(plan->policy_verdicts[direction].denies),
         is_known = audits && plan->audited[direction];
    plan->audited[direction] = denies;
    if (!denies || is_known)
        return;
    u32 rule = plan->policy_verdicts[direction].rule;
    packet->drop_reason = DROP_POLICY_DENIED;
    bool repeated = was_just_dropped(packet, &packet->dialled, direction);
    if (!(audits && repeated))
        count_denial(rule);
    if (repeated)
        return;
    struct edge_key edge =
        dropped_edge(packet, &packet->dialled, plan->client_pod, audits ? OUTCOME_AUDITED : OUTCOME_DROPPED);
    edge.rule = rule;
    if (plan->to_service) {
        edge.backend = plan->translated.destination;
        edge.backend_port = bpf_ntohs(plan->translated.destination_port);
    }
    report_dropped_edge(packet, &packet->dialled, &edge);
}
