// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// Internet checksums. A "change" is the ones' complement sum of new bytes minus old ones.
#include "packet.h"

INLINE u16 fold(u64 sum)
{
    sum = (sum & 0xffffffff) + (sum >> 32);
    sum = (sum & 0xffff) + (sum >> 16);
    sum = (sum & 0xffff) + (sum >> 16);
    return sum + (sum >> 16);
}

INLINE u64 word_change(u32 old, u32 new)
{
    return (u64)(u32)~old + new;
}

INLINE u64 address_change(const address_t *old, const address_t *new)
{
    return word_change(old->words[0], new->words[0]) + word_change(old->words[1], new->words[1]) +
           word_change(old->words[2], new->words[2]) + word_change(old->words[3], new->words[3]);
}

INLINE void patch_checksum(u16 *checksum, u64 change)
{
    *checksum = ~fold((u16) ~*checksum + change);
}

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
