// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// Changing a packet's addresses, ports and TTL.
#include "parse.h"

// Where the transport header keeps an Internet checksum, or 0 if it has none.
INLINE u32 checksum_offset(const struct headers *headers)
{
    if (headers->content == CONTENT_LATER_FRAGMENT)
        return 0;
    if (headers->tuple.protocol == IPPROTO_TCP)
        return headers->transport_offset + offsetof(struct tcp_header, checksum);
    if (headers->tuple.protocol == IPPROTO_UDP)
        return headers->transport_offset + offsetof(struct udp_header, checksum);
    return is_icmp(&headers->tuple) ? headers->transport_offset + offsetof(struct icmp_header, checksum) : 0;
}

INLINE bool has_pseudo_header(const struct tuple *tuple)
{
    return tuple->ipv6 || tuple->protocol != IPPROTO_ICMP;
}

INLINE u16 addresses_change(const struct tuple *tuple, const address_t *source, const address_t *destination)
{
    return fold(address_change(&tuple->source, source) + address_change(&tuple->destination, destination));
}

INLINE bool write_addresses(bpf_context_t *ctx, u32 offset, bool ipv6, const address_t *source,
                            const address_t *destination, u16 change)
{
    if (ipv6) {
        struct ipv6hdr *ip = header_at(ctx, offset, struct ipv6hdr);
        if (!ip)
            return false;
        *(address_t *)&ip->saddr = *source;
        *(address_t *)&ip->daddr = *destination;
        return true;
    }
    struct iphdr *ip = header_at(ctx, offset, struct iphdr);
    if (!ip)
        return false;
    ip->saddr = source->words[3];
    ip->daddr = destination->words[3];
    patch_checksum(&ip->check, change);
    return true;
}

// Writes the ports, or an echo's identifier. Returns the checksum's change, which is 0 if they stay.
INLINE u16 write_ports(bpf_context_t *ctx, const struct headers *headers, __be16 source, __be16 destination)
{
    const struct tuple *tuple = &headers->tuple;
    if (source == tuple->source_port && destination == tuple->destination_port)
        return 0;
    void *transport = bytes_at(ctx, headers->transport_offset, sizeof(struct icmp_header));
    if (!transport || headers->content == CONTENT_LATER_FRAGMENT)
        return 0;
    if (is_icmp(tuple))
        ((struct icmp_header *)transport)->id = source | destination;
    else
        *(struct ports *)transport = (struct ports){source, destination};
    return fold(word_change(tuple->source_port, source) + word_change(tuple->destination_port, destination));
}

INLINE bool patch_transport_checksum(bpf_context_t *ctx, const struct headers *headers, u16 change, u64 flags)
{
    u32 offset = checksum_offset(headers);
    if (headers->tuple.protocol == IPPROTO_UDP)
        flags |= BPF_F_MARK_MANGLED_0;
    return !offset || patch_checksum_at(ctx, offset, change, flags);
}

INLINE bool rewrite_addresses(bpf_context_t *ctx, const struct headers *headers, const address_t *source,
                              const address_t *destination)
{
    const struct tuple *tuple = &headers->tuple;
    u16 change = addresses_change(tuple, source, destination);
    if (!write_addresses(ctx, headers->network_offset, tuple->ipv6, source, destination, change))
        return false;
    // In IPv4 the header's checksum has made up for the change.
    if (tuple->ipv6)
        patch_received_sum(ctx, change);
    return !has_pseudo_header(tuple) || patch_transport_checksum(ctx, headers, change, BPF_F_PSEUDO_HDR);
}

// Makes the packet the reverse of `reply`.
INLINE bool rewrite(bpf_context_t *ctx, const struct headers *headers, const struct tuple *reply)
{
    u16 change = write_ports(ctx, headers, reply->destination_port, reply->source_port);
    if (change && !patch_transport_checksum(ctx, headers, change, 0))
        return false;
    return rewrite_addresses(ctx, headers, &reply->destination, &reply->source);
}

INLINE void decrement_ttl(bpf_context_t *ctx, const struct headers *headers)
{
    if (headers->tuple.ipv6) {
        struct ipv6hdr *ip = header_at(ctx, headers->network_offset, struct ipv6hdr);
        if (!ip)
            return;
        ip->hop_limit--;
        patch_received_sum(ctx, ~bpf_htons(0x0001));
        return;
    }
    struct iphdr *ip = header_at(ctx, headers->network_offset, struct iphdr);
    if (!ip)
        return;
    ip->ttl--;
    u32 checksum = ip->check + bpf_htons(0x0100);
    ip->check = checksum + (checksum >= 0xffff);
}

INLINE bool write_macs(bpf_context_t *ctx, const mac_t *destination, const mac_t *source)
{
    mac_t *macs = bytes_at(ctx, 0, 2 * sizeof(mac_t));
    if (!macs)
        return false;
    __builtin_memcpy(__builtin_assume_aligned(&macs[0], 2), __builtin_assume_aligned(destination, 2),
                     ETH_ALEN);
    __builtin_memcpy(__builtin_assume_aligned(&macs[1], 2), __builtin_assume_aligned(source, 2), ETH_ALEN);
    return true;
}
