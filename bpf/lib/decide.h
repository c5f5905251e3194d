// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// Plans what becomes of a new flow. Start at `decide`. This only reads the maps, and commit.h writes the plan
// into the flow table.
#include "detour.h"
#include "encryption.h"
#include "flow.h"
#include "previous_table.h"
#include "service.h"
#include "tunnel.h"

// The default NodePort range. A source port that we choose lies above it, or is privileged.
#define FIRST_NODE_PORT 30000
#define FIRST_NAT_PORT 32768

INLINE void set_verdict(struct plan *plan, enum verdict verdict, enum drop_reason reason)
{
    plan->verdict = verdict;
    plan->reason = reason;
}

// Classifies a flow's client, whose address is at `place`.
INLINE enum client client_at(struct tuple *tuple, enum place place)
{
    if (is_here(place))
        return CLIENT_LOCAL;
    return is_peer(place) || tunnel_peers.lookup(&tuple->source) ? CLIENT_CLUSTER : CLIENT_OUTSIDE;
}

// Plans the kind of the next hop, and where replies will enter the datapath.
INLINE void send_by(struct plan *plan, enum hop_kind kind, enum origin replies_from)
{
    plan->hop.kind = kind;
    plan->translated.origin = replies_from;
}

INLINE void translate_source(struct plan *plan, const address_t *source)
{
    if (is_unspecified(source)) {
        set_verdict(plan, VERDICT_DROP, DROP_NO_SOURCE_ADDRESS);
        return;
    }
    plan->new_source = !same_address(&plan->translated.source, source);
    plan->shares_ports = plan->masqueraded = true;
    plan->translated.source = *source;
}

// Plans to replace the source with the node's address on this link.
INLINE void masquerade(struct plan *plan, u32 ifindex)
{
    address_t *source = source_on(ifindex, &plan->translated.destination, plan->translated.ipv6);
    if (source)
        translate_source(plan, source);
    else
        set_verdict(plan, VERDICT_DROP, DROP_NO_SOURCE_ADDRESS);
}

// Plans forwarding to a backend on another machine. Without masquerade, its replies would go straight to the
// client.
INLINE void send_on_masqueraded(struct __sk_buff *skb, struct packet_context *packet)
{
    struct plan *plan = &packet->plan;
    send_by(plan, HOP_NETWORK, ORIGIN_NETWORK);
    if (look_up_route(skb, packet, &plan->translated.source, &plan->translated.destination) == ROUTE_NONE)
        set_verdict(plan, VERDICT_DROP, DROP_NO_ROUTE);
    else
        masquerade(plan, packet->route.ifindex);
}

// Whether a mid-connection packet without a flow may be of a connection that is older than its frontend. That
// may have begun under kube-proxy, or while the address was only a machine's. A pod's connection would have a
// flow.
INLINE bool may_predate_frontend(struct __sk_buff *skb, struct packet_context *packet)
{
    const struct tuple *tuple = &packet->headers.tuple;
    u32 only = 0;
    u8 *has_foreign_nat = foreign_nat.lookup(&only);
    if (packet->hook == HOOK_FROM_UPLINK && has_foreign_nat && *has_foreign_nat)
        return true;
    if (packet->hook == HOOK_FROM_POD || is_cluster_ip(&tuple->destination))
        return false;
    if (packet->hook != HOOK_FROM_UPLINK)
        return true;
    // Otherwise it is older only if the node was routing it, in which case it leaves by another link.
    return look_up_route(skb, packet, &tuple->source, &tuple->destination) != ROUTE_NONE &&
           packet->route.ifindex != skb->ifindex;
}

// If a Service was dialled, translates the plan's destination to a backend, or plans to refuse the packet.
INLINE void choose_backend(struct __sk_buff *skb, struct packet_context *packet)
{
    struct plan *plan = &packet->plan;
    struct frontend *frontend = find_serving_frontend(skb, &packet->headers.tuple);
    bool mid_connection = !may_open(&packet->headers);
    if (!frontend) {
        // A port that a ClusterIP lacks is refused. Mid-connection packets from the network skip that lookup:
        // most are for the node itself, and the rest are refused on their way out.
        if (!(mid_connection && packet->hook == HOOK_FROM_UPLINK) && is_missing_port(&packet->headers.tuple))
            set_verdict(plan, VERDICT_REFUSE, DROP_NO_ENDPOINT);
        return;
    }
    // It may be kube-proxy's connection, which conntrack knows. If not, the stack resets it.
    if (mid_connection &&
        place_of(&packet->headers.tuple.destination, packet->headers.tuple.ipv6) == PLACE_THIS_NODE)
        return;
    plan->may_predate_frontend = mid_connection && may_predate_frontend(skb, packet);
    if (READ_ONCE(plan->may_predate_frontend))
        return;
    plan->to_service = true;
    if (!allows_source(frontend, &packet->headers.tuple)) {
        set_verdict(plan, VERDICT_DROP, DROP_SOURCE_RANGE);
        return;
    }
    if (mid_connection) {
        set_verdict(plan, VERDICT_REFUSE, DROP_NO_FLOW);
        return;
    }
    struct backend *backend = pick_backend(packet, frontend);
    if (!backend) {
        if (frontend->drops_when_empty)
            set_verdict(plan, VERDICT_DROP, DROP_NO_LOCAL_ENDPOINT);
        else
            set_verdict(plan, VERDICT_REFUSE, DROP_NO_ENDPOINT);
        return;
    }
    plan->affinity_id = frontend->affinity_id;
    plan->affinity_seconds = frontend->affinity_seconds;
    plan->translated.destination = backend->address;
    plan->translated.destination_port = backend->port;
    plan->backend_hash = backend->hash;
}

// Plans delivery to a local pod if the destination is one. The hook's own rules may undo that.
INLINE void locate_destination(struct plan *plan)
{
    struct pod *pod = find_pod(&plan->translated.destination);
    if (!pod) {
        plan->place = place_of(&plan->translated.destination, plan->translated.ipv6);
        return;
    }
    plan->place = PLACE_LOCAL_PODS;
    plan->server_pod = pod->ifindex;
    plan->hop = hop_to_pod(pod);
    plan->translated.origin = ORIGIN_POD;
}

// Whether replies to this packet would be mistaken for another flow's packets, or for a Service's clients.
// Only then does the node's own connection need a flow.
INLINE bool would_lose_replies(struct packet_context *packet, enum origin replies_from)
{
    struct tuple reply;
    reverse(&reply, &packet->headers.tuple, replies_from);
    return packet->headers.content == CONTENT_PORTS &&
           (find_previous(&reply) || find_key(&reply) || find_frontend(&reply));
}

// Whether the node sends this from a port that no socket holds, or one of SCTP, which BPF cannot look up.
// Masquerade asks the sockets which ports are in use, so it can avoid this one only if it has a flow.
INLINE bool has_unseen_port(struct __sk_buff *skb, const struct headers *headers)
{
    if (headers->content != CONTENT_PORTS)
        return false;
    if (headers->tuple.protocol == IPPROTO_SCTP)
        return true;
    bool is_high = bpf_ntohs(headers->tuple.source_port) >= FIRST_NAT_PORT;
    return is_icmp(&headers->tuple) ? is_high : !skb->sk && (is_high || may_open(headers));
}

// Plans for a packet that is addressed to the node itself.
INLINE void decide_for_own_socket(struct packet_context *packet)
{
    struct plan *plan = &packet->plan;
    send_by(plan, HOP_CONTINUE, ORIGIN_STACK);
    plan->shares_ports = packet->hook == HOOK_TO_LOOPBACK;
    if (!may_open(&packet->headers) || !would_lose_replies(packet, ORIGIN_STACK)) {
        plan->verdict = VERDICT_IGNORE;
        return;
    }
    // If the client has a Service's address and port, the stack may send replies to a made-up gateway.
    struct tuple reply;
    reverse(&reply, &packet->headers.tuple, ORIGIN_STACK);
    if (packet->hook == HOOK_FROM_UPLINK && find_frontend(&reply))
        plan->reply_hop.kind = HOP_NETWORK;
}

INLINE void decide_from_pod(struct __sk_buff *skb, struct packet_context *packet, struct settings *settings)
{
    struct plan *plan = &packet->plan;
    struct pod *client = find_pod(&packet->headers.tuple.source);
    if (!client || client->ifindex != skb->ifindex) {
        set_verdict(plan, VERDICT_DROP, DROP_SPOOFED_SOURCE);
        return;
    }
    plan->client = CLIENT_LOCAL;
    plan->client_pod = client->ifindex;
    plan->reply_hop = hop_to_pod(client);
    if (plan->server_pod == plan->client_pod) {
        // A hairpin: the pod would answer its own address without sending anything.
        translate_source(plan, of_family(settings->gateways, plan->translated.ipv6));
    } else if (is_peer(plan->place)) {
        send_by(plan, HOP_NETWORK, ORIGIN_NETWORK);
    } else if (!plan->server_pod) {
        send_by(plan, HOP_CONTINUE, ORIGIN_STACK);
        plan->reply_hop.kind = HOP_CONTINUE;
    }
}

INLINE void decide_from_uplink(struct __sk_buff *skb, struct packet_context *packet,
                               const struct settings *settings)
{
    struct plan *plan = &packet->plan;
    // On a bridge, conntrack may have started a packet on the detour already.
    if (!plan->server_pod &&
        is_detour_address(settings, &plan->translated.destination, plan->translated.ipv6)) {
        plan->verdict = VERDICT_IGNORE;
        return;
    }
    if (!plan->to_service && plan->place != PLACE_LOCAL_PODS) {
        if (plan->place == PLACE_THIS_NODE)
            decide_for_own_socket(packet);
        else
            plan->verdict = VERDICT_IGNORE;
        return;
    }
    enum place client = place_of(&packet->headers.tuple.source, packet->headers.tuple.ipv6);
    plan->client = client_at(&packet->headers.tuple, client);
    if (is_here(client)) {
        set_verdict(plan, VERDICT_DROP, DROP_SPOOFED_SOURCE);
    } else if (plan->server_pod && (plan->to_service || is_peer(client)) &&
               !has_fixed_header(skb, &packet->headers)) {
        plan->reply_hop.kind = HOP_NETWORK;
    } else if (is_here(plan->place)) {
        // That includes outside clients that dial a pod directly: the node's firewall gets its say.
        send_by(plan, HOP_CONTINUE, ORIGIN_STACK);
        if (!plan->to_service)
            plan->client = CLIENT_UNREPORTED;
    } else {
        send_on_masqueraded(skb, packet);
        plan->reply_hop.kind = HOP_NETWORK;
    }
}

INLINE void decide_to_pod(struct __sk_buff *skb, struct packet_context *packet)
{
    struct plan *plan = &packet->plan;
    if (plan->server_pod != skb->ifindex)
        plan->verdict = VERDICT_IGNORE;
    struct tuple *tuple = &packet->headers.tuple;
    plan->client_pod = pod_of(&tuple->source);
    // A local pod's connection has been counted on its way into the stack.
    plan->client =
        plan->client_pod ? CLIENT_CLUSTER : client_at(tuple, place_of(&tuple->source, tuple->ipv6));
    plan->hop.kind = HOP_CONTINUE;
}

// Plans for a packet that the stack has routed towards a Service's address. Replies must seem to come back by
// the same link.
INLINE void decide_service_from_stack(struct __sk_buff *skb, struct packet_context *packet,
                                      struct settings *settings, enum place client)
{
    struct plan *plan = &packet->plan;
    plan->client = client_at(&packet->headers.tuple, client);
    struct link *link = find_link(skb->ifindex);
    if (!link) {
        set_verdict(plan, VERDICT_DROP, DROP_NO_ROUTE);
        return;
    }
    plan->reply_hop = hop_into_stack(skb->ifindex, link);
    if (plan->server_pod) {
        if (is_ipv4_loopback(&plan->translated.source))
            translate_source(plan, of_family(settings->gateways, false));
    } else if (plan->place == PLACE_THIS_NODE && client == PLACE_THIS_NODE) {
        plan->hop = (struct hop){.kind = HOP_REINJECT, .ifindex = LOOPBACK_IFINDEX};
        plan->shares_ports = true;
        plan->translated.origin = ORIGIN_STACK;
    } else if (is_here(plan->place)) {
        // With a previous CNI's pod at one end, only a reply to the Service's address crosses a hook.
        plan->hop = plan->reply_hop;
        plan->translated.origin = ORIGIN_STACK;
        plan->translated.source = packet->headers.tuple.destination;
    } else if (client == PLACE_LOCAL_PODS && is_peer(plan->place)) {
        send_by(plan, HOP_NETWORK, ORIGIN_NETWORK);
    } else {
        send_on_masqueraded(skb, packet);
    }
}

// Plans for a previous CNI's pod that has dialled a Service at the node's address. The packet has skipped the
// stack, so its replies must too, or conntrack would find them invalid.
INLINE void decide_from_old_pod(struct __sk_buff *skb, struct packet_context *packet)
{
    struct plan *plan = &packet->plan;
    plan->client = CLIENT_LOCAL;
    plan->reply_hop.kind = HOP_NETWORK;
    if (plan->server_pod)
        return;
    if (is_peer(plan->place)) {
        send_by(plan, HOP_NETWORK, ORIGIN_NETWORK);
    } else if (is_here(plan->place)) {
        // Only a reply to the node's address crosses a hook.
        translate_source(plan, &packet->headers.tuple.destination);
        send_by(plan, HOP_NETWORK, ORIGIN_STACK);
        if (plan->place == PLACE_THIS_NODE)
            plan->hop = (struct hop){.kind = HOP_REINJECT, .ifindex = LOOPBACK_IFINDEX};
    } else {
        send_on_masqueraded(skb, packet);
    }
}

INLINE void decide_to_loopback(struct __sk_buff *skb, struct packet_context *packet,
                               struct settings *settings)
{
    const struct tuple *tuple = &packet->headers.tuple;
    if (!packet->plan.to_service)
        decide_for_own_socket(packet);
    else if (place_of(&tuple->source, tuple->ipv6) == PLACE_LOCAL_PODS)
        decide_from_old_pod(skb, packet);
    else
        decide_service_from_stack(skb, packet, settings, PLACE_THIS_NODE);
}

// Whether replies to the packet's source, which is no pod's, would not come back by the link that it leaves
// by. Peers send only our pod CIDR into the tunnel, and into WireGuard the Node's addresses too.
INLINE bool is_foreign_to_link(struct __sk_buff *skb, struct tuple *tuple, struct settings *settings)
{
    bool is_limited = skb->ifindex == settings->tunnel_ifindex ||
                      (is_wireguard_link(skb->ifindex) && !is_node_address(&tuple->source, tuple->ipv6));
    return is_limited && !same_address(&tuple->source, of_family(settings->gateways, tuple->ipv6));
}

INLINE void decide_to_uplink(struct __sk_buff *skb, struct packet_context *packet, struct settings *settings)
{
    struct plan *plan = &packet->plan;
    struct tuple *tuple = &packet->headers.tuple;
    enum place client = place_of(&tuple->source, tuple->ipv6);
    if (client == PLACE_LOCAL_PODS)
        plan->client_pod = pod_of(&tuple->source);
    if (plan->to_service) {
        decide_service_from_stack(skb, packet, settings, client);
        return;
    }
    send_by(plan, HOP_CONTINUE, ORIGIN_NETWORK);
    plan->hop.ifindex = skb->ifindex;
    if (client == PLACE_LOCAL_PODS) {
        if (!is_peer(plan->place) && !is_unmasqueraded(&tuple->destination, tuple->ipv6))
            masquerade(plan, skb->ifindex);
    } else if (is_foreign_to_link(skb, tuple, settings)) {
        masquerade(plan, skb->ifindex);
    } else if (client == PLACE_THIS_NODE &&
               (has_unseen_port(skb, &packet->headers) || would_lose_replies(packet, ORIGIN_NETWORK))) {
        plan->shares_ports = true;
    } else {
        plan->verdict = VERDICT_IGNORE;
    }
}

// Gives a flow to a connection that may predate its frontend, so that revalidation can reset it if nobody
// answers.
INLINE void track_until_answered(struct __sk_buff *skb, struct packet_context *packet)
{
    struct plan *plan = &packet->plan;
    plan->verdict = VERDICT_TRACK;
    if (packet->hook != HOOK_TO_UPLINK) {
        send_by(plan, HOP_CONTINUE, ORIGIN_STACK);
        return;
    }
    // In the node's subnets, the stack sends a frontend's packets to a made-up gateway with the link's MAC.
    struct link *link = find_link(skb->ifindex);
    if (link && packet->headers.network_offset == ETH_HLEN && is_sent_to(skb, &link->mac))
        plan->hop = (struct hop){.kind = HOP_NETWORK};
}

// Whether the flow would reach a node's tunnel port without being a known node's. Whoever reaches that port
// can send as any pod. Masquerade would lend a pod or a Service's client a known node's address, so they may
// use that port on pods only.
INLINE bool is_forbidden_tunnel_access(struct packet_context *packet, const struct settings *settings)
{
    struct plan *plan = &packet->plan;
    if (!is_for_tunnel_port(&plan->translated, settings) || plan->place == PLACE_LOCAL_PODS ||
        plan->place == PLACE_PEER_PODS)
        return false;
    if (packet->hook == HOOK_FROM_POD || plan->to_service)
        return true;
    return packet->hook == HOOK_FROM_UPLINK && plan->place == PLACE_THIS_NODE &&
           !is_tunnel_packet(&packet->headers.tuple, settings);
}

// Begins the plan, up to the choice of a backend.
INLINE void decide_backend(struct __sk_buff *skb, struct packet_context *packet)
{
    packet->plan = (struct plan){.translated = packet->headers.tuple, .verdict = VERDICT_TRACK};
    if (packet->hook != HOOK_TO_POD && !has_fixed_header(skb, &packet->headers))
        choose_backend(skb, packet);
}

// Completes the plan: where its destination is, and then what the packet's hook makes of that.
INLINE void decide_path(struct __sk_buff *skb, struct packet_context *packet, struct settings *settings)
{
    struct plan *plan = &packet->plan;
    if (READ_ONCE(plan->verdict) != VERDICT_TRACK)
        return;
    locate_destination(plan);
    if (is_forbidden_tunnel_access(packet, settings)) {
        set_verdict(plan, VERDICT_DROP, DROP_TUNNEL_STRANGER);
        return;
    }
    switch (READ_ONCE(packet->hook)) {
    case HOOK_FROM_POD:
        decide_from_pod(skb, packet, settings);
        break;
    case HOOK_FROM_UPLINK:
        decide_from_uplink(skb, packet, settings);
        break;
    case HOOK_TO_POD:
        decide_to_pod(skb, packet);
        break;
    case HOOK_TO_LOOPBACK:
        decide_to_loopback(skb, packet, settings);
        break;
    default:
        decide_to_uplink(skb, packet, settings);
    }
    if (READ_ONCE(plan->may_predate_frontend) && READ_ONCE(plan->verdict) == VERDICT_IGNORE)
        track_until_answered(skb, packet);
    if (packet->headers.content == CONTENT_LATER_FRAGMENT && READ_ONCE(plan->verdict) == VERDICT_TRACK)
        set_verdict(plan, VERDICT_DROP, DROP_ORPHAN_FRAGMENT);
}

// Fills in `packet->plan`.
INLINE void decide(struct __sk_buff *skb, struct packet_context *packet, struct settings *settings)
{
    decide_backend(skb, packet);
    decide_path(skb, packet, settings);
}

// Whether the planned flow is the node's own, untranslated. That goes on even if the table is full:
// the kubelet's probes must not fail, nor an administrator be locked out.
INLINE bool is_nodes_own(const struct packet_context *packet)
{
    const struct tuple *tuple = &packet->headers.tuple;
    if (packet->plan.hop.kind != HOP_CONTINUE || !same_ends(&packet->plan.translated, tuple))
        return false;
    const address_t *node = tuple->origin == ORIGIN_STACK ? &tuple->source : &tuple->destination;
    return place_of(node, tuple->ipv6) == PLACE_THIS_NODE;
}
