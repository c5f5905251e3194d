// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// Network policy. It sees the client's own address, and the server's after a Service's translation.
#include "learned.h"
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
    packet->opened = packet->now / SECOND;
    packet->patterns[0] = 0;
}

INLINE void prepare_policy_for_flow(struct packet_context *packet, const struct flow *flow)
{
    struct plan *plan = &packet->plan;
    packet->dialled = flow->sides[ORIGINAL].key;
    packet->dialled.origin = 0;
    packet->revalidating = true;
    packet->opened = flow->started / SECOND;
    packet->patterns[0] = flow->pattern;
    plan->pattern = plan->allowing_rule = 0;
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

// Leaves a ruleset's verdict on the peer's class and the server's port in `packet->found`. If an entry that
// should be there is missing, the flow is denied.
INLINE void apply_ruleset(struct packet_context *packet, u32 version, u32 ruleset)
{
    struct table_key row = {KEY_BITS(row), version, ruleset, packet->peer_class};
    u32 *port_table = policy_tables.lookup(&row);
    struct port_key port = {KEY_BITS(port), version, port_table ? *port_table : 0,
                            bpf_htons(packet->dialled.protocol), packet->plan.translated.destination_port};
    struct policy_verdict *verdict = policy_rulings.lookup(&port);
    packet->found = verdict ? *verdict : (struct policy_verdict){.denies = RULING_DENY};
}

// Replaces the denial in `packet->found` if a rule with domain names comes before it, and notes that in the
// plan. A flow that such a rule has let in needs only the rule to stay, and not the address.
INLINE void apply_domain_names(struct packet_context *packet, u32 version, u32 ruleset)
{
    struct plan *plan = &packet->plan;
    struct policy_verdict denial = packet->found;
    list_patterns(plan->client_pod, &plan->translated.destination, packet->opened, &packet->patterns[1]);
    LOOP (u32 index = 0; index <= LEARNED_WAYS; index++) {
        struct table_key key = {KEY_BITS(key), version, ruleset | BY_PATTERN,
                                READ_ONCE(packet->patterns[index])};
        u32 *by_pattern = key.address_class ? policy_tables.lookup(&key) : NULL;
        if (!by_pattern)
            continue;
        apply_ruleset(packet, version, *by_pattern);
        if (READ_ONCE(packet->found.rule) && !READ_ONCE(packet->found.denies)) {
            plan->pattern = plan->pattern ?: key.address_class;
            return;
        }
    }
    packet->found = denial;
}

// Looks up one local pod's verdict, and leaves it in the plan. The rules under audit judge only what the
// enforced ones allow.
INLINE void look_up_policy(struct packet_context *packet, const struct settings *settings, u32 version,
                           enum direction direction, u32 pod, const address_t *peer)
{
    struct plan *plan = &packet->plan;
    struct policy_verdict *result = &plan->policy_verdicts[direction];
    *result = (struct policy_verdict){};
    LOOP (u32 audited = 0; audited < 2; audited++) {
        struct subject *subject = find_subject(pod | audited * AUDITED_SUBJECT, version);
        if (!subject)
            return;
        u32 ruleset = subject->rulesets[direction];
        if (ruleset) {
            struct class_key address = {KEY_BITS(address), version, packet->dialled.ipv6, *peer};
            u32 *address_class = policy_classes.lookup(&address);
            packet->peer_class = address_class ? *address_class : 0;
            apply_ruleset(packet, version, ruleset);
            if (direction == DIRECTION_EGRESS && READ_ONCE(packet->found.denies))
                apply_domain_names(packet, version, ruleset);
            if (READ_ONCE(packet->found.denies)) {
                *result =
                    (struct policy_verdict){packet->found.rule, RULING_DENY + (audited | settings->audits)};
                return;
            }
            if (!audited) {
                *result = packet->found;
                if (direction == DIRECTION_EGRESS && READ_ONCE(plan->pattern))
                    plan->allowing_rule = result->rule ^= plan->pattern;
            }
        }
        if (!subject->has_audits)
            return;
    }
}

// Leaves the egress and ingress verdicts in the plan, and returns true if the flow is to be dropped. What
// egress drops never meets the server's rules.
INLINE bool evaluate_policy(struct packet_context *packet, const struct settings *settings)
{
    struct plan *plan = &packet->plan;
    struct policy_verdict *verdicts = plan->policy_verdicts;
    u32 version = READ_ONCE(settings->policy_version);
    look_up_policy(packet, settings, version, DIRECTION_EGRESS, plan->client_pod,
                   &plan->translated.destination);
    bool is_dropped = READ_ONCE(verdicts[DIRECTION_EGRESS].denies) == RULING_DENY;
    look_up_policy(packet, settings, version, DIRECTION_INGRESS, is_dropped ? 0 : plan->server_pod,
                   &packet->dialled.source);
    return (READ_ONCE(verdicts[DIRECTION_EGRESS].denies) | READ_ONCE(verdicts[DIRECTION_INGRESS].denies)) &
           RULING_DENY;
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
INLINE void report_denial(struct packet_context *packet, enum direction direction)
{
    struct plan *plan = &packet->plan;
    u32 ruling = READ_ONCE(plan->policy_verdicts[direction].denies);
    bool audits = ruling == RULING_AUDIT, is_known = audits && plan->audited[direction];
    plan->audited[direction] = audits;
    if (ruling == RULING_ALLOW || is_known)
        return;
    u32 rule = plan->policy_verdicts[direction].rule;
    packet->drop_reason = DROP_POLICY_DENIED;
    bool repeated = was_just_dropped(packet, &packet->dialled, direction + 2 * audits);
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
