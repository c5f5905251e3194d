// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// ICMP errors about a flow. They go the way of its replies, translated with the packet they quote.
#include "forward.h"

// Parses the packet that an error quotes, and leaves the key of its flow in `packet->quoted_key`.
INLINE bool parse_quoted(struct __sk_buff *skb, struct packet_context *packet,
                         const struct settings *settings)
{
    struct headers *quoted = &packet->quoted;
    const struct tuple *error = &packet->headers.tuple;
    if (!parse_ip(skb, packet->headers.payload_offset, quoted) || !skip_extension_headers(skb, quoted) ||
        !parse_transport(skb, quoted, true))
        return false;
    reverse(&packet->quoted_key, &quoted->tuple, error->origin);
    packet->quoted_key.destination = error->destination;
    // The node's own errors quote a reply as it was on the detour.
    return same_address(&quoted->tuple.source, &error->destination) || is_on_detour(skb, settings);
}

// Patches the quoted transport checksum. Returns the change, which is none where the quote ends before it.
INLINE u64 patch_quoted_checksum(struct __sk_buff *skb, const struct headers *quoted, u64 change)
{
    u32 offset = checksum_offset(quoted);
    u16 *checksum = offset ? header_at(skb, offset, u16) : NULL;
    if (!checksum || (!*checksum && quoted->tuple.protocol == IPPROTO_UDP))
        return 0;
    u16 before = *checksum;
    patch_checksum(checksum, change);
    return word_change(before, *checksum);
}

// Makes the quote show the packet as its sender wrote it, which is `sent`.
INLINE bool restore_quote(struct __sk_buff *skb, struct packet_context *packet, const struct tuple *sent)
{
    struct headers *quoted = &packet->quoted;
    u16 addresses = addresses_change(&quoted->tuple, &sent->source, &sent->destination);
    if (!write_addresses(skb, packet->headers.payload_offset, sent->ipv6, &sent->source, &sent->destination,
                         addresses))
        return false;
    u64 ports = write_ports(skb, quoted, sent->source_port, sent->destination_port);
    u64 checksum = patch_quoted_checksum(skb, quoted, ports + (has_pseudo_header(sent) ? addresses : 0));
    // A quoted IPv4 header sums to the same as before.
    u64 change = ports + checksum + (sent->ipv6 ? addresses : 0);
    return patch_transport_checksum(skb, &packet->headers, fold(change), 0);
}

INLINE bool translate_error(struct __sk_buff *skb, struct packet_context *packet, const struct tuple *sent)
{
    // A router's error keeps its source address, unless that would reveal what lies behind a translation.
    bool hidden = !same_address(&packet->quoted.tuple.destination, &sent->destination);
    address_t error_source = hidden ? sent->destination : packet->headers.tuple.source;
    return restore_quote(skb, packet, sent) &&
           rewrite_addresses(skb, &packet->headers, &error_source, &sent->source);
}

INLINE int relay_icmp_error(struct __sk_buff *skb, struct packet_context *packet,
                            const struct settings *settings)
{
    enum origin origin = packet->headers.tuple.origin;
    struct flow *flow = NULL;
    if (parse_quoted(skb, packet, settings)) {
        flow = find_flow(&packet->quoted_key, &packet->flow);
        if (!flow)
            migrate_if_previous(skb, packet, &packet->quoted_key);
    }
    // Every flow of a pod is in the table, so an error about any other is not for it.
    if (!flow || has_lost_pod(flow))
        return at_pod(packet) ? drop_unrecorded(DROP_NO_FLOW) : PASS;

    struct side *side = own_side(flow, &packet->flow), *other = other_side(flow, &packet->flow);
    if (must_strip_gre(skb->cb[1], &side->hop))
        return strip_gre(skb);
    if (origin == ORIGIN_POD && side->pod != skb->ifindex)
        return drop(skb, packet, DROP_SPOOFED_SOURCE);
    if (packet->headers.ttl <= 1 && is_routed_by_us(origin, &side->hop))
        return drop(skb, packet, DROP_TTL_EXCEEDED);
    const struct tuple *detoured = reply_by_detour(packet, settings, flow);
    if (!detoured && refresh_hop(skb, packet, side, other) == ROUTE_NONE)
        return drop(skb, packet, DROP_NO_ROUTE);
    if (flow->translated && !translate_error(skb, packet, detoured ? detoured : &other->key))
        return drop_unrecorded(DROP_MALFORMED);
    return tag_if_detoured(skb, detoured,
                           forward(skb, packet, origin, &side->hop, flow->translated, !detoured));
}
