// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// Writing a planned flow into the table, with a source port that no other flow or socket uses.
#include "decide.h"
#include "report.h"
#include "shortcut.h"
#include "slots.h"

// Older verifiers bound the attempts of one stage.
#define PORT_ATTEMPTS 64
#define PORT_ATTEMPTS_AT_ONCE 16
#define FIRST_UNPRIVILEGED_PORT 1024

enum attempt {
    KEY_ADDED,
    KEY_TAKEN,
    RACE_LOST, // `work->victim` is this same flow, opened by another packet
};

// A privileged port stays one, since servers such as NFS's trust no other. As in netfilter, it also
// stays in its half of them.
INLINE __be16 random_nat_port(const struct tuple *tuple)
{
    const u32 half = FIRST_UNPRIVILEGED_PORT / 2;
    u32 own = bpf_ntohs(tuple->source_port), random = bpf_get_prandom_u32();
    if (own < FIRST_UNPRIVILEGED_PORT && !is_icmp(tuple))
        return bpf_htons((own & half) + 1 + random % (half - 1));
    return bpf_htons(FIRST_NAT_PORT + random % (65536 - FIRST_NAT_PORT));
}

// The far end may rely on a client's port, and random ones soon meet its TIME_WAIT. But a port at
// which the node is reached, or may be one day, is only for the pod that is reached there.
INLINE bool may_keep_port(struct work *work, const struct tuple *reply)
{
    const struct tuple *tuple = &work->headers.tuple;
    u16 port = bpf_ntohs(tuple->source_port);
    if (!READ_ONCE(work->plan.new_source))
        return true;
    if (is_icmp(tuple))
        return port >= FIRST_NAT_PORT;
    struct frontend *frontend = find_frontend(reply);
    return frontend ? leads_to_sender(frontend, tuple)
                    : port && (port < FIRST_NODE_PORT || port >= FIRST_NAT_PORT);
}

// The node's own connections are not in the table, so a translated flow must ask its sockets.
INLINE bool clashes_with_socket(struct __sk_buff *skb, struct work *work, const struct flow *flow)
{
    const struct plan *plan = &work->plan;
    if (!flow->translated)
        return false;
    if (READ_ONCE(plan->shares_ports))
        return socket_state(skb, &flow->sides[1].key);
    // The client may also be connected to this node's backend directly.
    return READ_ONCE(plan->place) == PLACE_THIS_NODE && plan->translated.protocol == IPPROTO_TCP &&
           socket_state(skb, &plan->translated) == BPF_TCP_ESTABLISHED;
}

INLINE void fill_flow(struct flow *flow, const struct work *work)
{
    const struct plan *plan = &work->plan;
    flow->started = flow->last_seen = bpf_ktime_get_ns();
    flow->client = plan->client;
    flow->saw_syn = is_opening(&work->headers);
    flow->end_reason = END_OPEN;
    flow->accounted = flow->handshake_microseconds = flow->masquerade_ifindex = 0;
    flow->backend_hash = plan->backend_hash;
    flow->to_service = plan->to_service;
    flow->masqueraded = plan->masqueraded;
    flow->standing = plan->standing;
    flow->confirmed = false;
    flow->sides[0] = (struct side){.key = work->headers.tuple, .hop = plan->hop, .pod = plan->client_pod};
    flow->sides[1] = (struct side){.hop = plan->reply_hop, .pod = plan->server_pod};
    flow->sides[0].audited = plan->audited[DIRECTION_EGRESS];
    flow->sides[1].audited = plan->audited[DIRECTION_INGRESS];
    reverse(&flow->sides[1].key, &plan->translated, plan->translated.origin);
    // A way through the network is looked up by the first packet to take it, and DNS replies are copied.
    flow->sides[0].reviewed = work->epoch - (plan->hop.kind == HOP_NETWORK);
    flow->sides[1].reviewed =
        work->epoch - (plan->reply_hop.kind == HOP_NETWORK || is_pods_dns_query(&work->headers.tuple));
}

INLINE enum attempt try_reply_key(struct work *work, const struct settings *settings, struct tuple *key)
{
    if (find_previous(key))
        return KEY_TAKEN;
    if (add_key(key, &work->flow, 1))
        return KEY_ADDED;
    struct flow *holder = find_flow(key, &work->victim);
    if (holder && !is_over(holder, settings, work->now))
        return same_ends(&other_side(holder, &work->victim)->key, &work->headers.tuple) ? RACE_LOST
                                                                                        : KEY_TAKEN;
    // Where ports are scarce, a retried SYN is the lesser evil.
    if (holder && holds_port(holder) && (s64)(work->now - holder->last_seen) < (s64)HELD_PORT_TIMEOUT &&
        READ_ONCE(work->port_attempts) <= PORT_ATTEMPTS_AT_ONCE)
        return KEY_TAKEN;
    if (holder)
        end_flow(holder, &work->victim, END_TIMEOUT);
    return add_key(key, &work->flow, 1) ? KEY_ADDED : KEY_TAKEN;
}

// Adding the reply's key is what reserves the source port.
INLINE enum attempt reserve_port(struct __sk_buff *skb, struct work *work, const struct settings *settings,
                                 struct flow *flow)
{
    struct plan *plan = &work->plan;
    struct tuple *reply = &flow->sides[1].key;
    LOOP (int tried = 0; tried < PORT_ATTEMPTS_AT_ONCE; tried++) {
        work->port_attempts++;
        if (READ_ONCE(work->headers.content) != CONTENT_PORTS) {
            if (tried)
                break;
        } else if (READ_ONCE(work->port_attempts) > READ_ONCE(work->keeps_port)) {
            reply->destination_port = plan->translated.source_port = random_nat_port(&work->headers.tuple);
            if (find_frontend(reply))
                continue;
        }
        flow->translated = !same_ends(&plan->translated, &work->headers.tuple);
        if (clashes_with_socket(skb, work, flow))
            continue;
        enum attempt attempt = try_reply_key(work, settings, reply);
        if (attempt != KEY_TAKEN)
            return attempt;
    }
    return KEY_TAKEN;
}

// Leaves the reference of an empty, busy slot in `work->flow`.
INLINE bool make_room(struct work *work, const struct settings *settings)
{
    if (!claim_slot(work, settings))
        return false;
    struct flow *flow = flow_at(READ_ONCE(work->victim.slot));
    if (!flow)
        return false;
    if (READ_ONCE(work->search.victim_state) != SLOT_FREE) {
        if (flow->end_reason == END_EVICTED && has_expired(flow, settings, work->now))
            flow->end_reason = END_TIMEOUT;
        report_end(flow, &work->victim);
        count_slot(flow, READ_ONCE(work->victim.slot), -1);
    }
    work->flow = (struct flow_reference){.slot = work->victim.slot, .serial = ++flow->serial};
    return true;
}

// The connection is reported by its flow on the pod's side of the stack, so that one is told.
INLINE void note_masquerade(struct __sk_buff *skb, struct work *work)
{
    struct tuple reply;
    reverse(&reply, &work->headers.tuple, ORIGIN_STACK);
    struct flow *pod_side = find_flow(&reply, &work->victim);
    if (pod_side) {
        pod_side->masquerade_port = work->plan.translated.source_port;
        pod_side->masquerade_ifindex = skb->ifindex;
    }
}

INLINE bool has_ports_to_try(const struct work *work)
{
    return work->headers.content == CONTENT_PORTS && work->port_attempts < PORT_ATTEMPTS;
}

INLINE void fill_slot(struct work *work, struct flow *flow)
{
    fill_flow(flow, work);
    count_slot(flow, READ_ONCE(work->flow.slot), 1);
    if (work->plan.affinity_seconds)
        remember_backend(work);
    work->keeps_port = may_keep_port(work, &flow->sides[1].key);
    work->port_attempts = 0;
}

// Puts a filled slot in force after the last attempt at a port, or else frees it. Leaves the reference of
// the flow to follow in `work->flow`. False if no port is free.
INLINE bool commit(struct __sk_buff *skb, struct work *work, struct flow *flow, enum attempt attempt)
{
    if (attempt == KEY_ADDED && add_key(&flow->sides[0].key, &work->flow, 0)) {
        set_state(flow, SLOT_LIVE);
        put_shortcut(hash_tuple(&flow->sides[0].key), &work->flow, 0);
        put_shortcut(hash_tuple(&flow->sides[1].key), &work->flow, 1);
        if (work->plan.new_source && !work->plan.to_service)
            note_masquerade(skb, work);
        return true;
    }
    if (attempt == KEY_ADDED)
        remove_key(&flow->sides[1].key, READ_ONCE(work->flow.slot));
    free_slot(flow, READ_ONCE(work->flow.slot));
    if (attempt == KEY_TAKEN)
        return false;
    // The loser of a race follows the winner. If that is gone too, the freed slot still describes this
    // packet's way.
    if (attempt == RACE_LOST) {
        work->flow = work->victim;
        work->flow.side ^= 1;
    } else if (find_flow(&work->headers.tuple, &work->victim)) {
        work->flow = work->victim;
    }
    return true;
}
