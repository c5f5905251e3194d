// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// Changing a packet's addresses, ports and TTL.
#include "checksum.h"

INLINE u16 addresses_change(const struct tuple *tuple, const address_t *source, const address_t *destination)
{
    return fold(address_change(&tuple->source, source) + address_change(&tuple->destination, destination));
}

INLINE bool write_addresses(struct __sk_buff *skb, u32 offset, bool ipv6, const address_t *source,
                            const address_t *destination, u16 change)
{
    if (ipv6) {
        struct ipv6hdr *ip = header_at(skb, offset, struct ipv6hdr);
        if (!ip)
            return false;
        *(address_t *)&ip->saddr = *source;
        *(address_t *)&ip->daddr = *destination;
        return true;
    }
    struct iphdr *ip = header_at(skb, offset, struct iphdr);
    if (!ip)
        return false;
    ip->saddr = source->words[3];
    ip->daddr = destination->words[3];
    patch_checksum(&ip->check, change);
    return true;
}

// Returns the change, or 0 if the ports stay.
INLINE u16 write_ports(struct __sk_buff *skb, const struct headers *headers, __be16 source,
                       __be16 destination)
{
    const struct tuple *tuple = &headers->tuple;
    if (source == tuple->source_port && destination == tuple->destination_port)
        return 0;
    void *transport = bytes_at(skb, headers->transport_offset, sizeof(struct icmp_header));
    if (!transport || headers->content == CONTENT_LATER_FRAGMENT)
        return 0;
    if (is_icmp(tuple))
        ((struct icmp_header *)transport)->id = source | destination;
    else
        *(struct ports *)transport = (struct ports){source, destination};
    return fold(word_change(tuple->source_port, source) + word_change(tuple->destination_port, destination));
}

// Only the helper knows whether the field holds a checksum, or the start of one that the NIC finishes.
INLINE bool patch_transport_checksum(struct __sk_buff *skb, const struct headers *headers, u16 change,
                                     u64 flags)
{
    u32 offset = checksum_offset(headers);
    if (headers->tuple.protocol == IPPROTO_UDP)
        flags |= BPF_F_MARK_MANGLED_0;
    return !offset || bpf_l4_csum_replace(skb, offset, 0, change, flags) == 0;
}

INLINE bool rewrite_addresses(struct __sk_buff *skb, const struct headers *headers, const address_t *source,
                              const address_t *destination)
{
    const struct tuple *tuple = &headers->tuple;
    u16 change = addresses_change(tuple, source, destination);
    if (!write_addresses(skb, ETH_HLEN, tuple->ipv6, source, destination, change))
        return false;
    // Some NICs hand over the sum of the whole packet. In IPv4 the header checksum keeps that true.
    if (tuple->ipv6)
        bpf_csum_update(skb, change);
    return !has_pseudo_header(tuple) || patch_transport_checksum(skb, headers, change, BPF_F_PSEUDO_HDR);
}

// Makes the packet the reverse of `reply`.
INLINE bool rewrite(struct __sk_buff *skb, const struct headers *headers, const struct tuple *reply)
{
    u16 change = write_ports(skb, headers, reply->destination_port, reply->source_port);
    if (change && !patch_transport_checksum(skb, headers, change, 0))
        return false;
    return rewrite_addresses(skb, headers, &reply->destination, &reply->source);
}

INLINE void decrement_ttl(struct __sk_buff *skb, bool ipv6)
{
    if (ipv6) {
        struct ipv6hdr *ip = header_at(skb, ETH_HLEN, struct ipv6hdr);
        if (!ip)
            return;
        ip->hop_limit--;
        bpf_csum_update(skb, ~bpf_htons(0x0001));
        return;
    }
    struct iphdr *ip = header_at(skb, ETH_HLEN, struct iphdr);
    if (!ip)
        return;
    ip->ttl--;
    u32 checksum = ip->check + bpf_htons(0x0100);
    ip->check = checksum + (checksum >= 0xffff);
}
