// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// Whether a packet fits its next hop.
#include "parse.h"

#define LARGEST_IP_LENGTH 0xffff
#define JUMBO_OPTION_SIZE 8

// The length of each segment that a GSO packet will be cut into. BIG TCP may give an IPv6 packet a jumbo
// option, which its segments do not get.
INLINE u32 segment_length(struct __sk_buff *skb, const struct headers *headers)
{
    bool is_jumbo = headers->tuple.ipv6 && headers->length > sizeof(struct ipv6hdr) + LARGEST_IP_LENGTH &&
                    !has_plain_header(headers);
    return headers->payload_offset - headers->network_offset + skb->gso_size - is_jumbo * JUMBO_OPTION_SIZE;
}

INLINE bool is_too_big(struct __sk_buff *skb, const struct headers *headers, const struct hop *hop)
{
    // SCTP hides the sizes in a GSO packet. It resends a lost packet alone, and that one is checked.
    if (!hop->mtu || headers->length <= hop->mtu || skb->gso_size == GSO_BY_FRAGS)
        return false;
    return !skb->gso_size || segment_length(skb, headers) > hop->mtu;
}
