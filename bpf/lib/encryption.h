// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// Encryption between nodes. The kernel's WireGuard does the work, and the routes say what goes into its link.
#include "detour.h"
#include "route.h"

INLINE const struct encryption *get_encryption(void)
{
    u32 only = 0;
    return encryption.lookup(&only);
}

INLINE bool is_wireguard_link(u32 ifindex)
{
    const struct encryption *config = get_encryption();
    return config && config->ifindex == ifindex;
}

INLINE bool requires_encryption(void)
{
    const struct encryption *config = get_encryption();
    return config && config->is_required;
}

// Whether this is the address by which peers know the node.
INLINE bool is_node_address(const address_t *address, bool ipv6)
{
    const struct encryption *config = get_encryption();
    return config && same_address(address, ipv6 ? &config->addresses[1] : &config->addresses[0]);
}

// Whether this is one of WireGuard's own packets, which it authenticates itself.
INLINE bool is_wireguard_packet(const struct tuple *tuple)
{
    const struct encryption *config = get_encryption();
    if (!config || !config->port || tuple->protocol != IPPROTO_UDP)
        return false;
    bool arriving = tuple->origin == ORIGIN_NETWORK;
    return (arriving ? tuple->destination_port : tuple->source_port) == config->port &&
           is_node_address(arriving ? &tuple->destination : &tuple->source, tuple->ipv6);
}

// The same for an Ethernet frame that has yet to be parsed. Every encrypted packet passes here twice, and a
// large one once for each segment, so this reads no more than it must.
INLINE bool is_wireguard_frame(struct __sk_buff *skb, bool arriving)
{
    const struct encryption *config = get_encryption();
    if (!config || !config->port)
        return false;
    const struct ports *ports;
    if (skb->protocol == bpf_htons(ETH_P_IP)) {
        const struct iphdr *ip = bytes_at(skb, ETH_HLEN, sizeof(struct iphdr) + sizeof(struct ports));
        if (!ip || ip->protocol != IPPROTO_UDP || ip->ihl != sizeof(*ip) / 4 ||
            ip->frag_off & ~IPV4_DONT_FRAGMENT ||
            (arriving ? ip->daddr : ip->saddr) != config->addresses[0].words[3])
            return false;
        ports = (const void *)(ip + 1);
    } else {
        const struct ipv6hdr *ip = bytes_at(skb, ETH_HLEN, sizeof(struct ipv6hdr) + sizeof(struct ports));
        if (!ip || skb->protocol != bpf_htons(ETH_P_IPV6) || ip->nexthdr != IPPROTO_UDP ||
            !same_address((const address_t *)(arriving ? &ip->daddr : &ip->saddr), &config->addresses[1]))
            return false;
        ports = (const void *)(ip + 1);
    }
    return (arriving ? ports->destination : ports->source) == config->port;
}

// Whether a packet from the network had to be encrypted, and was not. That is so if its reply would go into
// the WireGuard link, or would meet the unreachable route that stands in while there is no link.
INLINE bool arrives_unencrypted(struct __sk_buff *skb, struct packet_context *packet,
                                const struct settings *settings)
{
    const struct tuple *tuple = &packet->headers.tuple;
    if (!requires_encryption() || is_wireguard_link(skb->ifindex) || is_on_detour(skb, settings) ||
        is_wireguard_packet(tuple))
        return false;
    int result = ask_routes(skb, packet, &tuple->destination, &tuple->source);
    if (result == BPF_FIB_LKUP_RET_SUCCESS || result == BPF_FIB_LKUP_RET_NO_NEIGH)
        return is_wireguard_link(packet->route.ifindex);
    return result == BPF_FIB_LKUP_RET_UNREACHABLE;
}
