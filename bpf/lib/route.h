// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// Where a packet goes next.
#include "packet_context.h"

// bcc declares this helper with an argument too few.
static long (*redirect_neighbour)(u32 ifindex, struct bpf_redir_neigh *next_hop, int size,
                                  u64 flags) = (void *)BPF_FUNC_redirect_neigh;

enum route {
    ROUTE_NONE,
    ROUTE_UNRESOLVED, // the link and next hop are known, the MAC is not
    ROUTE_COMPLETE,
};

INLINE struct hop hop_to_pod(const struct pod *pod)
{
    return (struct hop){
        .kind = HOP_POD,
        .ifindex = pod->ifindex,
        .destination_mac = pod->pod_mac,
        .source_mac = pod->host_mac,
        .mtu = pod->shaped_mtu,
        .shaped = pod->shaped_mtu != 0,
    };
}

// Reads a hop to a pod anew, since a chained CNI plugin may change the pod's MAC.
INLINE void refresh_hop_to_pod(struct side *side, struct side *other)
{
    struct pod *pod = side->hop.kind == HOP_POD ? find_pod(&other->key.source) : NULL;
    if (pod)
        side->hop = hop_to_pod(pod);
}

// Asks the node's routing tables, and leaves the answer in `packet->route`. Returns a BPF_FIB_LKUP_RET_*.
INLINE int ask_routes(struct __sk_buff *skb, struct packet_context *packet, const address_t *source,
                      const address_t *destination)
{
    struct bpf_fib_lookup *route = &packet->route;
    __builtin_memset(route, 0, sizeof(*route));
    route->ifindex = skb->ifindex;
    // With a length given, the helper does not hold this packet against the route's MTU.
    route->tot_len = 1;
    if (packet->headers.tuple.ipv6) {
        route->family = FAMILY_IPV6;
        *(address_t *)route->ipv6_src = *source;
        *(address_t *)route->ipv6_dst = *destination;
    } else {
        route->family = FAMILY_IPV4;
        route->ipv4_src = source->words[3];
        route->ipv4_dst = destination->words[3];
    }
    return bpf_fib_lookup(skb, route, sizeof(*route), 0);
}

// Finds the route by which a packet can be sent, and leaves it in `packet->route`.
INLINE enum route look_up_route(struct __sk_buff *skb, struct packet_context *packet, const address_t *source,
                                const address_t *destination)
{
    int result = ask_routes(skb, packet, source, destination);
    packet->route_lacks_mac = result == BPF_FIB_LKUP_RET_NO_NEIGH;
    if (result == BPF_FIB_LKUP_RET_SUCCESS)
        return ROUTE_COMPLETE;
    return result == BPF_FIB_LKUP_RET_NO_NEIGH ? ROUTE_UNRESOLVED : ROUTE_NONE;
}

INLINE struct hop hop_into_stack(u32 ifindex, const struct link *link)
{
    return (struct hop){.kind = HOP_REINJECT, .ifindex = ifindex, .destination_mac = link->mac};
}

// Has a side's packets enter the stack by the link that leads back to their source, as rp_filter wants.
INLINE void reinject_by_route(struct __sk_buff *skb, struct packet_context *packet, struct side *side,
                              const struct side *other)
{
    if (look_up_route(skb, packet, &other->key.source, &other->key.destination) == ROUTE_NONE)
        return;
    struct link *link = find_link(packet->route.ifindex);
    if (link)
        side->hop = hop_into_stack(packet->route.ifindex, link);
}

// Looks up a direction's next hop in the network anew.
INLINE enum route refresh_hop(struct __sk_buff *skb, struct packet_context *packet, struct side *side,
                              const struct side *other)
{
    if (side->hop.kind != HOP_NETWORK)
        return ROUTE_COMPLETE;
    enum route found = look_up_route(skb, packet, &other->key.destination, &other->key.source);
    if (found == ROUTE_NONE)
        return found;
    struct link *link = find_link(packet->route.ifindex);
    side->hop.ifindex = packet->route.ifindex;
    side->hop.mtu = link ? link->mtu : found == ROUTE_COMPLETE ? packet->route.mtu_result : 0;
    if (found == ROUTE_COMPLETE) {
        side->hop.destination_mac = *(mac_t *)packet->route.dmac;
        side->hop.source_mac = *(mac_t *)packet->route.smac;
    }
    return found;
}

// Sends by way of the kernel's neighbour table. That resolves an unknown MAC, and makes the kernel
// check a known one, which it only does for neighbours that it sees in use.
INLINE int redirect_to_next_hop(struct packet_context *packet)
{
    struct bpf_redir_neigh next_hop = {.nh_family = packet->route.family};
    *(address_t *)next_hop.ipv6_nh = *(address_t *)packet->route.ipv6_dst;
    return redirect_neighbour(packet->route.ifindex, &next_hop, sizeof(next_hop), 0);
}
