// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// Addresses and tuples.
#include "base.h"
#include "layout.h"

// The two directions of a flow, as conntrack names them. They index `sides`.
enum {
    ORIGINAL,
    REPLY
};

INLINE u64 mix_hash(u64 value)
{
    value = (value ^ value >> 32) * 0x9e3779b97f4a7c15ULL;
    value = (value ^ value >> 29) * 0xbf58476d1ce4e5b9ULL;
    return value ^ value >> 32;
}

INLINE void set_ipv4(address_t *address, __be32 ipv4)
{
    *address = (address_t){{0, 0, bpf_htonl(0xffff), ipv4}};
}

INLINE u32 address_difference(const address_t *a, const address_t *b)
{
    return (a->words[0] ^ b->words[0]) | (a->words[1] ^ b->words[1]) | (a->words[2] ^ b->words[2]) |
           (a->words[3] ^ b->words[3]);
}

INLINE bool same_address(const address_t *a, const address_t *b)
{
    return !address_difference(a, b);
}

INLINE bool is_unspecified(const address_t *address)
{
    return !(address->words[0] | address->words[1] | address->words[2] | address->words[3]);
}

INLINE bool is_ipv4_mapped(const address_t *address)
{
    return !(address->words[0] | address->words[1] | (address->words[2] ^ bpf_htonl(0xffff)));
}

INLINE bool is_ipv4_loopback(const address_t *address)
{
    return is_ipv4_mapped(address) && (address->words[3] & bpf_htonl(0xff000000)) == bpf_htonl(0x7f000000);
}

INLINE bool is_ipv6_multicast(const address_t *address)
{
    return *(const u8 *)address == 0xff;
}

INLINE bool is_ipv6_link_local(const address_t *address)
{
    return (address->words[0] & bpf_htonl(0xffc00000)) == bpf_htonl(0xfe800000);
}

// Picks from an array that holds an IPv4 and an IPv6 address.
INLINE address_t *of_family(address_t *pair, bool ipv6)
{
    return ipv6 ? &pair[1] : &pair[0];
}

// Whether two tuples have the same addresses and ports.
INLINE bool same_ends(const struct tuple *a, const struct tuple *b)
{
    return !(address_difference(&a->source, &b->source) |
             address_difference(&a->destination, &b->destination) | (a->source_port ^ b->source_port) |
             (a->destination_port ^ b->destination_port));
}

// The tuple of a reply to `tuple` that comes in from `origin`.
INLINE void reverse(struct tuple *reply, const struct tuple *tuple, enum origin origin)
{
    reply->source = tuple->destination;
    reply->destination = tuple->source;
    reply->source_port = tuple->destination_port;
    reply->destination_port = tuple->source_port;
    reply->protocol = tuple->protocol;
    reply->origin = origin;
    reply->ipv6 = tuple->ipv6;
    reply->pad = 0;
}

INLINE bool is_pods_dns_query(const struct tuple *tuple)
{
    return tuple->origin == ORIGIN_POD && tuple->protocol == IPPROTO_UDP &&
           tuple->destination_port == bpf_htons(53);
}

// Whether this is a pod's side of a DNS exchange over UDP or TCP, whose replies stay off the fast path.
INLINE bool is_pods_dns(const struct tuple *tuple)
{
    return tuple->destination_port == bpf_htons(53) && tuple->origin == ORIGIN_POD &&
           (tuple->protocol == IPPROTO_UDP || tuple->protocol == IPPROTO_TCP);
}
