// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// Writing a planned flow into the table, with a source port that no other flow or socket uses.
#include "decide.h"
#include "report.h"
#include "flow_cache.h"
#include "slots.h"

// Older verifiers bound the attempts of one stage.
#define PORT_ATTEMPTS 64
#define PORT_ATTEMPTS_AT_ONCE 16
#define FIRST_UNPRIVILEGED_PORT 1024

enum attempt {
    KEY_ADDED,
    KEY_TAKEN,
    RACE_LOST, // `packet->key_holder` is this same flow, opened by another packet
};

// Picks a source port for NAT. A privileged port stays one, since servers such as NFS's trust no other. As in
// netfilter, it also stays in its half of them.
INLINE __be16 random_nat_port(const struct tuple *tuple)
{
    const u32 half = FIRST_UNPRIVILEGED_PORT / 2;
    u32 own = bpf_ntohs(tuple->source_port), random = bpf_get_prandom_u32();
    if (own < FIRST_UNPRIVILEGED_PORT && !is_icmp(tuple))
        return bpf_htons((own & half) + 1 + random % (half - 1));
    return bpf_htons(FIRST_NAT_PORT + random % (65536 - FIRST_NAT_PORT));
}

// Whether to try the client's own source port first. The server may rely on it, and random ones soon meet its
// TIME_WAIT. But a frontend's port is only for the pod behind that frontend, and the NodePort range is kept
// free.
INLINE bool may_keep_port(struct packet_context *packet, const struct tuple *reply)
{
    const struct tuple *tuple = &packet->headers.tuple;
    u16 port = bpf_ntohs(tuple->source_port);
    if (!READ_ONCE(packet->plan.new_source))
        return true;
    if (is_icmp(tuple))
        return port >= FIRST_NAT_PORT;
    struct frontend *frontend = find_frontend(reply);
    return frontend ? leads_to_sender(frontend, tuple)
                    : port && (port < FIRST_NODE_PORT || port >= FIRST_NAT_PORT);
}

// Whether a translated flow would take the tuple of one of the node's own connections. Those are not in the
// table, so this asks the sockets.
INLINE bool clashes_with_socket(struct __sk_buff *skb, struct packet_context *packet, const struct flow *flow)
{
    const struct plan *plan = &packet->plan;
    if (!flow->translated)
        return false;
    if (READ_ONCE(plan->shares_ports))
        return socket_state(skb, &flow->sides[REPLY].key);
    // The client may also be connected to this node's backend directly.
    return READ_ONCE(plan->place) == PLACE_THIS_NODE && plan->translated.protocol == IPPROTO_TCP &&
           socket_state(skb, &plan->translated) == BPF_TCP_ESTABLISHED;
}

INLINE void fill_flow(struct flow *flow, const struct packet_context *packet)
{
    const struct plan *plan = &packet->plan;
    flow->started = flow->last_seen = bpf_ktime_get_ns();
    flow->client = plan->client;
    flow->saw_syn = is_opening(&packet->headers);
    flow->end_reason = END_OPEN;
    flow->accounted = flow->handshake_microseconds = flow->masquerade_ifindex = 0;
    flow->accounted_handshake = flow->accounted_unanswered = flow->accounted_retransmits = 0;
    flow->backend_hash = plan->backend_hash;
    flow->to_service = plan->to_service;
    flow->masqueraded = plan->masqueraded;
    flow->standing = plan->standing;
    flow->pattern = plan->pattern;
    flow->allowing_rule = plan->allowing_rule;
    flow->confirmed = false;
    flow->sides[ORIGINAL] =
        (struct side){.key = packet->headers.tuple, .hop = plan->hop, .pod = plan->client_pod};
    flow->sides[REPLY] = (struct side){.hop = plan->reply_hop, .pod = plan->server_pod};
    flow->sides[ORIGINAL].audited = plan->audited[DIRECTION_EGRESS];
    flow->sides[REPLY].audited = plan->audited[DIRECTION_INGRESS];
    reverse(&flow->sides[REPLY].key, &plan->translated, plan->translated.origin);
    // An outdated `valid_epoch` keeps a direction off the fast path. Its first packet must look up a hop in
    // the network, and DNS replies must be copied.
    flow->sides[ORIGINAL].valid_epoch = packet->epoch - (plan->hop.kind == HOP_NETWORK);
    flow->sides[REPLY].valid_epoch =
        packet->epoch - (plan->reply_hop.kind == HOP_NETWORK || is_pods_dns(&packet->headers.tuple));
}

// Tries to add the reply's key to the index, and ends a flow that holds it but is over.
INLINE enum attempt try_reply_key(struct packet_context *packet, const struct settings *settings,
                                  struct tuple *key)
{
    if (find_previous(key))
        return KEY_TAKEN;
    if (add_key(key, &packet->flow, REPLY))
        return KEY_ADDED;
    struct flow *holder = find_flow(key, &packet->key_holder);
    if (holder && !is_over(holder, settings, packet->now))
        return same_ends(&other_side(holder, &packet->key_holder)->key, &packet->headers.tuple) ? RACE_LOST
                                                                                                : KEY_TAKEN;
    // A port that the server has in TIME_WAIT is passed over in the first attempts. After those ports are
    // scarce, and a retried SYN is better than a drop.
    if (holder && holds_port(holder) && (s64)(packet->now - holder->last_seen) < (s64)HELD_PORT_TIMEOUT &&
        READ_ONCE(packet->port_attempts) <= PORT_ATTEMPTS_AT_ONCE)
        return KEY_TAKEN;
    if (holder)
        end_flow(holder, &packet->key_holder, END_TIMEOUT);
    return add_key(key, &packet->flow, REPLY) ? KEY_ADDED : KEY_TAKEN;
}

// Tries some source ports. Adding the reply's key to the index is what reserves one.
INLINE enum attempt reserve_port(struct __sk_buff *skb, struct packet_context *packet,
                                 const struct settings *settings, struct flow *flow)
{
    struct plan *plan = &packet->plan;
    struct tuple *reply = &flow->sides[REPLY].key;
    LOOP (int tried = 0; tried < PORT_ATTEMPTS_AT_ONCE; tried++) {
        packet->port_attempts++;
        if (READ_ONCE(packet->headers.content) != CONTENT_PORTS) {
            if (tried)
                break;
        } else if (READ_ONCE(packet->port_attempts) > READ_ONCE(packet->keeps_port)) {
            reply->destination_port = plan->translated.source_port = random_nat_port(&packet->headers.tuple);
            if (find_frontend(reply))
                continue;
        }
        flow->translated = !same_ends(&plan->translated, &packet->headers.tuple);
        if (clashes_with_socket(skb, packet, flow))
            continue;
        enum attempt attempt = try_reply_key(packet, settings, reply);
        if (attempt != KEY_TAKEN)
            return attempt;
    }
    return KEY_TAKEN;
}

// Claims a slot, and reports the flow that was in it. Leaves the reference of the empty, busy slot in
// `packet->flow`.
INLINE bool allocate_slot(struct packet_context *packet, const struct settings *settings)
{
    if (!claim_slot(packet, settings))
        return false;
    struct flow *flow = flow_at(READ_ONCE(packet->search.victim.slot));
    if (!flow)
        return false;
    if (READ_ONCE(packet->search.victim_state) != SLOT_FREE) {
        if (flow->end_reason == END_EVICTED && has_expired(flow, settings, packet->now))
            flow->end_reason = END_TIMEOUT;
        report_end(flow, &packet->search.victim);
        count_slot(flow, READ_ONCE(packet->search.victim.slot), -1);
    }
    packet->flow = (struct flow_reference){.slot = packet->search.victim.slot, .serial = ++flow->serial};
    return true;
}

// Copies the masqueraded source into the connection's flow on the pod's side of the stack, which is the one
// that is reported.
INLINE void note_masquerade(struct __sk_buff *skb, struct packet_context *packet)
{
    struct tuple reply;
    reverse(&reply, &packet->headers.tuple, ORIGIN_STACK);
    struct flow *pod_side = find_flow(&reply, &packet->pod_side);
    if (pod_side) {
        pod_side->masquerade_port = packet->plan.translated.source_port;
        pod_side->masquerade_ifindex = skb->ifindex;
    }
}

INLINE bool has_ports_to_try(const struct packet_context *packet)
{
    return packet->headers.content == CONTENT_PORTS && packet->port_attempts < PORT_ATTEMPTS;
}

INLINE void fill_slot(struct packet_context *packet, struct flow *flow)
{
    fill_flow(flow, packet);
    count_slot(flow, READ_ONCE(packet->flow.slot), 1);
    if (packet->plan.affinity_seconds)
        remember_backend(packet);
    packet->keeps_port = may_keep_port(packet, &flow->sides[REPLY].key);
    packet->port_attempts = 0;
}

// Puts a filled slot in force after the last attempt at a port, or else frees it. Leaves the reference of
// the flow to follow in `packet->flow`. False if no port is free.
INLINE bool commit(struct __sk_buff *skb, struct packet_context *packet, struct flow *flow,
                   enum attempt attempt)
{
    if (attempt == KEY_ADDED && add_key(&flow->sides[ORIGINAL].key, &packet->flow, ORIGINAL)) {
        set_state(flow, SLOT_LIVE);
        cache_flow(hash_tuple(&flow->sides[ORIGINAL].key), &packet->flow, ORIGINAL);
        cache_flow(hash_tuple(&flow->sides[REPLY].key), &packet->flow, REPLY);
        if (packet->plan.new_source && !packet->plan.to_service)
            note_masquerade(skb, packet);
        return true;
    }
    if (attempt == KEY_ADDED)
        remove_key(&flow->sides[REPLY].key, READ_ONCE(packet->flow.slot));
    free_slot(flow, READ_ONCE(packet->flow.slot));
    if (attempt == KEY_TAKEN)
        return false;
    // The loser of a race follows the winner. If that is gone too, the freed slot still describes this
    // packet's way.
    if (attempt == RACE_LOST) {
        packet->flow = packet->key_holder;
        packet->flow.side ^= 1;
    } else if (find_flow(&packet->headers.tuple, &packet->key_holder)) {
        packet->flow = packet->key_holder;
    }
    return true;
}
