// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// Turning a packet that cannot be delivered into a reset or an ICMP error for its sender.
#include "forward.h"

#define ANSWER_TTL 64
#define ICMP4_PORT_UNREACHABLE 3
#define ICMP4_FRAGMENTATION_NEEDED 4
#define ICMP6_PORT_UNREACHABLE 4

// The sum of up to MAX_QUOTE bytes of the packet.
INLINE u16 sum_bytes(struct __sk_buff *skb, struct packet_context *packet, u32 offset, u64 length)
{
    __builtin_memset(packet->checksum_buffer, 0, sizeof(packet->checksum_buffer));
    bpf_skb_load_bytes(skb, offset, packet->checksum_buffer, one_to(length, MAX_QUOTE));
    return fold((u32)bpf_csum_diff(NULL, 0, packet->checksum_buffer, sizeof(packet->checksum_buffer), 0));
}

INLINE u16 sum_pseudo_header(const address_t *source, const address_t *destination, u8 protocol, u16 length)
{
    // The ffff of a mapped IPv4 address adds nothing to a ones' complement sum.
    const address_t nothing = {};
    return fold(address_change(&nothing, source) + address_change(&nothing, destination) +
                bpf_htons(protocol) + bpf_htons(length));
}

INLINE bool write_ip_header(struct __sk_buff *skb, const struct headers *headers, const address_t *source,
                            u8 protocol, u16 payload_size)
{
    const struct tuple *asked = &headers->tuple;
    if (asked->ipv6) {
        struct ipv6hdr ip = {
            .version = 6,
            .payload_len = bpf_htons(payload_size),
            .nexthdr = protocol,
            .hop_limit = ANSWER_TTL,
        };
        *(address_t *)&ip.saddr = *source;
        *(address_t *)&ip.daddr = asked->source;
        return bpf_skb_store_bytes(skb, headers->network_offset, &ip, sizeof(ip), 0) == 0;
    }
    struct iphdr ip = {
        .version = 4,
        .ihl = sizeof(ip) / 4,
        .tot_len = bpf_htons(sizeof(ip) + payload_size),
        .frag_off = IPV4_DONT_FRAGMENT,
        .ttl = ANSWER_TTL,
        .protocol = protocol,
    };
    ip.saddr = source->words[3];
    ip.daddr = asked->source.words[3];
    ip.check = ~fold((u32)bpf_csum_diff(NULL, 0, &ip, sizeof(ip), 0));
    return bpf_skb_store_bytes(skb, headers->network_offset, &ip, sizeof(ip), 0) == 0;
}

INLINE bool become_reset(struct __sk_buff *skb, const struct headers *headers)
{
    const struct tuple *asked = &headers->tuple;
    struct tcp_header tcp = {
        .ports = {asked->destination_port, asked->source_port},
        .words = sizeof(tcp) / 4 << 4,
        .flags = TCP_RST,
    };
    if (headers->tcp_flags & TCP_ACK) {
        tcp.sequence = bpf_htonl(headers->acknowledgement);
    } else {
        tcp.flags |= TCP_ACK;
        tcp.acknowledgement = bpf_htonl(sequence_end(headers));
    }
    u16 pseudo_header = sum_pseudo_header(&asked->destination, &asked->source, IPPROTO_TCP, sizeof(tcp));
    u16 header = fold((u32)bpf_csum_diff(NULL, 0, &tcp, sizeof(tcp), 0));
    // Patching both sums into an empty field is right with checksum offload and without.
    return bpf_skb_change_tail(skb, headers->transport_offset + sizeof(tcp), 0) == 0 &&
           write_ip_header(skb, headers, &asked->destination, IPPROTO_TCP, sizeof(tcp)) &&
           bpf_skb_store_bytes(skb, headers->transport_offset, &tcp, sizeof(tcp), 0) == 0 &&
           patch_transport_checksum(skb, headers, pseudo_header, BPF_F_PSEUDO_HDR) &&
           patch_transport_checksum(skb, headers, header, 0);
}

// Keeps checksum offload from spoiling an ICMP error. If the packet was waiting for a NIC to finish its
// checksum, the NIC will still do so, inside the quote, and BPF cannot call that off. So the field gets the
// one value that finishing leaves as it is: minus half the sum of the other bytes.
INLINE void disarm_checksum_offload(struct __sk_buff *skb, struct packet_context *packet)
{
    const struct headers *headers = &packet->headers;
    u32 offset = checksum_offset(headers);
    u16 value = 0;
    if (!offset || is_icmp(&headers->tuple) || bpf_skb_store_bytes(skb, offset, &value, sizeof(value), 0))
        return;
    value = ~sum_bytes(skb, packet, headers->transport_offset, skb->len - headers->transport_offset);
    value = value >> 1 | value << 15;
    bpf_skb_store_bytes(skb, offset, &value, sizeof(value), 0);
}

INLINE struct icmp_header icmp_error_for(const struct packet_context *packet)
{
    bool ipv6 = packet->headers.tuple.ipv6;
    if (packet->drop_reason == DROP_TTL_EXCEEDED)
        return (struct icmp_header){.type = ipv6 ? ICMP6_TIME_EXCEEDED : ICMP4_TIME_EXCEEDED};
    if (packet->drop_reason == DROP_TOO_BIG)
        return (struct icmp_header){
            .type = ipv6 ? ICMP6_TOO_BIG : ICMP4_UNREACHABLE,
            .code = ipv6 ? 0 : ICMP4_FRAGMENTATION_NEEDED,
            .mtu = bpf_htons(packet->exceeded_mtu),
        };
    return (struct icmp_header){
        .type = ipv6 ? ICMP6_UNREACHABLE : ICMP4_UNREACHABLE,
        .code = ipv6 ? ICMP6_PORT_UNREACHABLE : ICMP4_PORT_UNREACHABLE,
    };
}

INLINE bool is_routing_fault(u8 reason)
{
    return reason == DROP_TTL_EXCEEDED || reason == DROP_TOO_BIG;
}

// The source address of an ICMP error. A router's errors come from the node's address, unless they go to the
// node's own stack, which accepts no packet from itself. All others come from the address that was dialled.
INLINE address_t *error_source_for(struct __sk_buff *skb, struct packet_context *packet,
                                   struct settings *settings)
{
    struct tuple *asked = &packet->headers.tuple;
    if (!is_routing_fault(packet->drop_reason) || asked->origin == ORIGIN_STACK)
        return &asked->destination;
    struct link *link = find_link(skb->ifindex);
    return of_family(link ? link->sources : settings->gateways, asked->ipv6);
}

INLINE bool become_icmp_error(struct __sk_buff *skb, struct packet_context *packet, struct settings *settings)
{
    const struct tuple *asked = &packet->headers.tuple;
    u32 quoted = packet->headers.length < MAX_QUOTE ? packet->headers.length : MAX_QUOTE;
    u32 start = packet->headers.network_offset;
    if (bpf_skb_change_tail(skb, start + quoted, 0))
        return false;
    if (asked->origin == ORIGIN_NETWORK)
        disarm_checksum_offload(skb, packet);

    address_t error_source = *error_source_for(skb, packet, settings);
    struct icmp_header icmp = icmp_error_for(packet);
    u16 length = sizeof(icmp) + quoted;
    u64 sum =
        sum_bytes(skb, packet, start, quoted) + (u64)(u32)bpf_csum_diff(NULL, 0, &icmp, sizeof(icmp), 0);
    if (asked->ipv6)
        sum += sum_pseudo_header(&error_source, &asked->source, IPPROTO_ICMPV6, length);
    icmp.checksum = ~fold(sum);

    u32 ip_size = ip_header_size(asked->ipv6);
    return bpf_skb_adjust_room(skb, ip_size + sizeof(icmp), BPF_ADJ_ROOM_MAC, 0) == 0 &&
           write_ip_header(skb, &packet->headers, &error_source, asked->ipv6 ? IPPROTO_ICMPV6 : IPPROTO_ICMP,
                           length) &&
           bpf_skb_store_bytes(skb, start + ip_size, &icmp, sizeof(icmp), 0) == 0;
}

// Sends a packet that has become its own answer back the way it came.
INLINE int send_back(struct __sk_buff *skb, const struct headers *headers)
{
    enum origin origin = headers->tuple.origin;
    struct ethhdr *ethernet = ensure_ethernet(skb, headers) ? header_at(skb, 0, struct ethhdr) : NULL;
    if (!ethernet)
        return TC_ACT_SHOT;
    struct hop back = {.destination_mac = *(mac_t *)ethernet->h_source,
                       .source_mac = *(mac_t *)ethernet->h_dest};
    write_macs(skb, &back.destination_mac, &back.source_mac);
    if (origin == ORIGIN_POD)
        return bpf_redirect_peer(skb->ifindex, 0);
    skb->tc_index = ALREADY_HANDLED;
    return bpf_redirect(skb->ifindex, origin == ORIGIN_STACK ? BPF_F_INGRESS : 0);
}

// Applies the rate limit on ICMP errors to the network, where senders may forge their source.
INLINE bool may_send_error(struct packet_context *packet)
{
    return packet->headers.tuple.origin != ORIGIN_NETWORK ||
           is_within_rate(&packet->icmp_errors, ERRORS_PER_SECOND, packet->now);
}

INLINE int answer(struct __sk_buff *skb, struct packet_context *packet, struct settings *settings)
{
    const struct headers *headers = &packet->headers;
    if (headers->content == CONTENT_LATER_FRAGMENT || (headers->tcp_flags & TCP_RST))
        return TC_ACT_SHOT;
    if (is_on_detour(skb, settings) && !address_to_detour(skb, packet))
        return TC_ACT_SHOT;
    // A reset keeps the TCP header where it is, which it cannot behind options or extension headers.
    bool reset = headers->tuple.protocol == IPPROTO_TCP && !is_routing_fault(packet->drop_reason) &&
                 has_plain_header(headers);
    bool built = reset ? become_reset(skb, headers)
                       : may_send_error(packet) && become_icmp_error(skb, packet, settings);
    return built ? tag_if_detoured(skb, is_on_detour(skb, settings), send_back(skb, headers)) : TC_ACT_SHOT;
}
