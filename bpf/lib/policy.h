// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// Network policy. It sees the client's own address, and the server's after a Service's translation.
#include "report.h"
#include "stage.h"

#define KEY_BITS(key) (8 * (sizeof(key) - sizeof(u32)))

// Only a packet that the node itself sends has come in by no link.
INLINE bool is_exempt(struct __sk_buff *skb, const struct work *work)
{
    if (!(work->plan.client_pod | work->plan.server_pod))
        return true;
    if (skb->tc_index == TRACED)
        return work->traced_from_socket;
    return work->headers.tuple.origin == ORIGIN_STACK && !skb->ingress_ifindex;
}

INLINE bool is_ours_to_judge(const struct settings *settings, const struct hop *hop)
{
    return settings->policy_edition && !(settings->stack_judges && hop->kind == HOP_CONTINUE);
}

INLINE void put_plan_on_trial(struct work *work)
{
    work->dialled = work->headers.tuple;
    work->reviewing = false;
}

INLINE void put_flow_on_trial(struct work *work, const struct flow *flow)
{
    struct plan *plan = &work->plan;
    work->dialled = flow->sides[0].key;
    work->reviewing = true;
    plan->translated.destination = flow->sides[1].key.source;
    plan->translated.destination_port = flow->sides[1].key.source_port;
    plan->client_pod = flow->sides[0].pod;
    plan->server_pod = flow->sides[1].pod;
    plan->to_service = flow->to_service;
    plan->audited[DIRECTION_EGRESS] = flow->sides[0].audited;
    plan->audited[DIRECTION_INGRESS] = flow->sides[1].audited;
}

INLINE struct subject *find_subject(u32 ifindex, u32 edition)
{
    struct subject_key key = {.ifindex = ifindex, .edition = edition};
    return ifindex && edition ? policy_subjects.lookup(&key) : NULL;
}

// A hit would pass neither end's rules.
INLINE bool skips_dns_cache(u32 ifindex)
{
    struct settings *settings = get_settings();
    struct subject *subject = settings ? find_subject(ifindex, settings->policy_edition) : NULL;
    return subject && subject->skips_dns_cache;
}

// Leaves the ruling of one local pod's rules in the plan. An entry that should be there and is not, denies.
INLINE void rule_on(struct work *work, u32 edition, enum direction direction, u32 pod, const address_t *peer)
{
    struct ruling *result = &work->plan.rulings[direction];
    *result = (struct ruling){};
    struct subject *subject = find_subject(pod, edition);
    u32 ruleset = subject ? subject->rulesets[direction] : 0;
    if (!ruleset)
        return;
    result->denies = true;

    struct class_key address = {KEY_BITS(address), edition, work->dialled.ipv6, *peer};
    u32 *address_class = policy_classes.lookup(&address);
    struct table_key row = {KEY_BITS(row), edition, ruleset, address_class ? *address_class : 0};
    u32 *port_table = policy_tables.lookup(&row);
    if (!port_table)
        return;
    struct ruling_key port = {KEY_BITS(port), edition, *port_table, bpf_htons(work->dialled.protocol),
                              work->plan.translated.destination_port};
    struct ruling *ruling = policy_rulings.lookup(&port);
    if (ruling)
        *result = *ruling;
}

// Leaves both rulings in the plan. What egress drops never meets the server's rules.
INLINE void judge(struct work *work, u32 edition, bool audits)
{
    struct plan *plan = &work->plan;
    rule_on(work, edition, DIRECTION_EGRESS, plan->client_pod, &plan->translated.destination);
    bool is_dropped = !audits && READ_ONCE(plan->rulings[DIRECTION_EGRESS].denies);
    rule_on(work, edition, DIRECTION_INGRESS, is_dropped ? 0 : plan->server_pod, &work->dialled.source);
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

// Tells of a denial: under audit, once for each flow and direction.
INLINE void report_ruling(struct work *work, enum direction direction, bool audits)
{
    struct plan *plan = &work->plan;
    bool denies = READ_ONCE(plan->rulings[direction].denies), is_known = audits && plan->audited[direction];
    plan->audited[direction] = denies;
    if (!denies || is_known)
        return;
    u32 rule = plan->rulings[direction].rule;
    work->reason = DROP_POLICY_DENIED;
    // The flows on the two sides of the stack are one connection, but each direction gets its record.
    work->dialled.origin = direction;
    bool repeated = was_just_dropped(work, &work->dialled);
    if (!(audits && repeated))
        count_denial(rule);
    struct flow_record *record = repeated ? NULL : begin_drop_record(work, &work->dialled, plan->client_pod);
    if (!record)
        return;
    record->outcome = audits ? OUTCOME_AUDITED : OUTCOME_DROPPED;
    record->rule = rule;
    if (plan->to_service) {
        record->backend = plan->translated.destination;
        record->backend_port = bpf_ntohs(plan->translated.destination_port);
    }
    submit_record(record);
}
