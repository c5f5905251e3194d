// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// Ports for fragments. Only a datagram's first fragment carries them, so they are stored for the others.
#include "packet_context.h"
#include "parse.h"

#define FRAGMENT_TIMEOUT (30 * SECOND)

INLINE void share_fragment_ports(struct packet_context *packet)
{
    struct headers *headers = &packet->headers;
    struct tuple *tuple = &headers->tuple;
    struct fragment_key key = {
        .source = tuple->source,
        .destination = tuple->destination,
        .id = headers->fragment_id,
        .protocol = headers->fragment_protocol,
        .origin = tuple->origin,
    };
    if (headers->fragment == FIRST_FRAGMENT) {
        struct fragment_ports ports = {
            .expires = packet->now + FRAGMENT_TIMEOUT,
            .source_port = tuple->source_port,
            .destination_port = tuple->destination_port,
            .protocol = tuple->protocol,
        };
        fragments.update(&key, &ports);
        return;
    }
    struct fragment_ports *first = fragments.lookup(&key);
    if (first && packet->now < first->expires) {
        tuple->source_port = first->source_port;
        tuple->destination_port = first->destination_port;
        tuple->protocol = first->protocol;
    }
}

// Parses a packet without changing it, for a hook that only decides which other hook is to get it.
INLINE bool parse_with_ports(struct __sk_buff *skb, struct packet_context *packet)
{
    struct headers *headers = &packet->headers;
    if (!parse_outer_ip(skb, headers) || !skip_extension_headers(skb, headers) ||
        !parse_transport(skb, headers, false))
        return false;
    if (READ_ONCE(headers->fragment) != NOT_A_FRAGMENT)
        share_fragment_ports(packet);
    return true;
}
