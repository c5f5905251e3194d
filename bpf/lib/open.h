// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// Writing a planned flow into the table, with a source port that no other flow or socket uses.
#include "decide.h"
#include "report.h"
#include "shortcut.h"

#define PORT_ATTEMPTS 64

enum attempt {
    KEY_ADDED,
    KEY_TAKEN,
    RACE_LOST, // `work->victim` is this same flow, opened by another packet
};

INLINE __be16 random_nat_port(void)
{
    return bpf_htons(FIRST_NAT_PORT + bpf_get_prandom_u32() % (65536 - FIRST_NAT_PORT));
}

// A client's ports seldom repeat. Random ones soon meet the server's TIME_WAIT, which delays the SYN.
INLINE bool may_keep_port(const struct plan *plan)
{
    return !READ_ONCE(plan->new_source) || bpf_ntohs(plan->translated.source_port) >= FIRST_NAT_PORT;
}

// The state of the node's socket that would receive a packet with this tuple, or 0. UDP's all listen.
INLINE u32 socket_state(struct __sk_buff *skb, const struct tuple *tuple)
{
    struct bpf_sock_tuple wanted = {};
    u32 size = sizeof(wanted.ipv6);
    if (tuple->ipv6) {
        *(address_t *)wanted.ipv6.saddr = tuple->source;
        *(address_t *)wanted.ipv6.daddr = tuple->destination;
        wanted.ipv6.sport = tuple->source_port;
        wanted.ipv6.dport = tuple->destination_port;
    } else {
        wanted.ipv4.saddr = tuple->source.words[3];
        wanted.ipv4.daddr = tuple->destination.words[3];
        wanted.ipv4.sport = tuple->source_port;
        wanted.ipv4.dport = tuple->destination_port;
        size = sizeof(wanted.ipv4);
    }
    if (tuple->protocol == IPPROTO_UDP) {
        struct bpf_sock *bound = bpf_sk_lookup_udp(skb, &wanted, size, BPF_F_CURRENT_NETNS, 0);
        if (!bound)
            return 0;
        bpf_sk_release(bound);
        return BPF_TCP_LISTEN;
    }
    struct bpf_sock *socket = tuple->protocol == IPPROTO_TCP
                                  ? bpf_skc_lookup_tcp(skb, &wanted, size, BPF_F_CURRENT_NETNS, 0)
                                  : NULL;
    if (!socket)
        return 0;
    u32 state = socket->state;
    bpf_sk_release(socket);
    return state;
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
    LOOP (int tried = 0; tried < PORT_ATTEMPTS; tried++) {
        if (READ_ONCE(work->headers.content) != CONTENT_PORTS) {
            if (tried)
                break;
        } else if (tried || !may_keep_port(plan)) {
            reply->destination_port = plan->translated.source_port = random_nat_port();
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
    if (READ_ONCE(work->victim_state) != SLOT_FREE) {
        if (flow->end_reason == END_EVICTED && has_expired(flow, settings, work->now))
            flow->end_reason = END_TIMEOUT;
        report_end(flow, &work->victim);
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

// Fills the slot. Leaves the reference of the flow to follow in `work->flow`. False if no port is free.
INLINE bool commit(struct __sk_buff *skb, struct work *work, const struct settings *settings,
                   struct flow *flow)
{
    fill_flow(flow, work);
    if (work->plan.affinity_seconds)
        remember_backend(work);
    enum attempt attempt = reserve_port(skb, work, settings, flow);
    if (attempt == KEY_ADDED && add_key(&flow->sides[0].key, &work->flow, 0)) {
        set_state(flow, SLOT_LIVE);
        put_shortcut(hash_tuple(&flow->sides[0].key), &work->flow, 0);
        put_shortcut(hash_tuple(&flow->sides[1].key), &work->flow, 1);
        if (work->plan.new_source && !work->plan.to_service)
            note_masquerade(skb, work);
        return true;
    }
    if (attempt == KEY_ADDED)
        remove_key(&flow->sides[1].key);
    set_state(flow, SLOT_FREE);
    if (attempt == KEY_TAKEN)
        return false;
    // The loser of a race follows the winner. Should that be gone too, our own copy serves once.
    if (attempt == RACE_LOST) {
        work->flow = work->victim;
        work->flow.side ^= 1;
    } else if (find_flow(&work->headers.tuple, &work->victim)) {
        work->flow = work->victim;
    }
    return true;
}
