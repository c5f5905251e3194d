// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// Reading a packet's headers.
#include "tc_xdp.h"
#include "tuple.h"

#define IPV4_DONT_FRAGMENT bpf_htons(0x4000)
#define IPV4_MORE_FRAGMENTS bpf_htons(0x2000)
#define IPV4_FRAGMENT_OFFSET bpf_htons(0x1fff)
#define IPV6_FRAGMENT_OFFSET bpf_htons(0xfff8)
#define MAX_EXTENSION_HEADERS 8
// How far into a packet we are sure to look for its transport header, or for a quoted one.
#define MAX_HEADERS 512
#define GSO_BY_FRAGS 0xffff // the `gso_size` of SCTP's GSO packets, which are lists of whole packets

enum tcp_flag {
    TCP_FIN = 0x01,
    TCP_SYN = 0x02,
    TCP_RST = 0x04,
    TCP_ACK = 0x10,
};

enum icmp_type {
    ICMP4_ECHO_REPLY = 0,
    ICMP4_UNREACHABLE = 3,
    ICMP4_ECHO = 8,
    ICMP4_TIME_EXCEEDED = 11,
    ICMP4_PARAMETER_PROBLEM = 12,
    ICMP6_UNREACHABLE = 1,
    ICMP6_TOO_BIG = 2,
    ICMP6_TIME_EXCEEDED = 3,
    ICMP6_ECHO = 128,
    ICMP6_ECHO_REPLY = 129,
    ICMP6_LISTENER_QUERY = 130,
    ICMP6_ROUTER_ADVERTISEMENT = 134,
    ICMP6_NEIGHBOUR_ADVERTISEMENT = 136,
    ICMP6_LISTENER_REPORT = 143,
};

struct ports {
    __be16 source;
    __be16 destination;
};

struct tcp_header {
    struct ports ports;
    __be32 sequence;
    __be32 acknowledgement;
    u8 words; // in the upper four bits
    u8 flags;
    __be16 window;
    u16 checksum;
    __be16 urgent;
};

struct udp_header {
    struct ports ports;
    __be16 length;
    u16 checksum;
};

struct icmp_header {
    u8 type;
    u8 code;
    u16 checksum;
    __be16 id;
    __be16 mtu; // an echo's sequence number
};

struct extension_header {
    u8 next;
    u8 length;
    __be16 fragment_offset; // these two in a fragment header only
    __be32 fragment_id;
};

enum content {
    CONTENT_PORTS,      // the source port or echo identifier may be changed
    CONTENT_ECHO_REPLY, // a flow that it opens keeps its identifier
    CONTENT_OPAQUE,     // another protocol, tracked by addresses alone
    CONTENT_LATER_FRAGMENT,
    CONTENT_ICMP_ERROR,
    CONTENT_NEIGHBOUR_DISCOVERY,
};

enum fragment {
    NOT_A_FRAGMENT,
    FIRST_FRAGMENT,
    LATER_FRAGMENT,
};

struct headers {
    struct tuple tuple;
    u32 length; // of the IP packet
    __be32 fragment_id;
    u32 sequence;
    u32 acknowledgement;
    u16 transport_offset;
    u16 payload_offset;
    u16 fragment_offset;
    u8 network_offset; // the length of the link's own header; the hook sets it
    u8 content;
    u8 fragment;
    u8 fragment_protocol;
    u8 tcp_flags; // 0 unless this is TCP
    u8 ttl;
    u8 may_fragment;
} __attribute__((aligned(8)));

INLINE bool is_sent_to(bpf_context_t *ctx, const mac_t *mac)
{
    const u16 *destination = bytes_at(ctx, 0, ETH_ALEN), *wanted = (const u16 *)mac;
    return destination &&
           !((destination[0] ^ wanted[0]) | (destination[1] ^ wanted[1]) | (destination[2] ^ wanted[2]));
}

#ifndef XDP
// Whether a pod's frame is untagged, and of the type that `skb` says. Netkit lets a packet socket choose
// both.
INLINE bool is_plain_frame(struct __sk_buff *skb)
{
    struct ethhdr *ethernet = header_at(skb, 0, struct ethhdr);
    return ethernet && ethernet->h_proto == skb->protocol && !skb->vlan_present;
}
#endif

INLINE u32 ip_header_size(bool ipv6)
{
    return ipv6 ? sizeof(struct ipv6hdr) : sizeof(struct iphdr);
}

INLINE bool parse_ipv4(bpf_context_t *ctx, u32 offset, struct headers *headers)
{
    struct iphdr *ip = header_at(ctx, offset, struct iphdr);
    if (!ip || ip->version != 4 || ip->ihl < 5)
        return false;
    set_ipv4(&headers->tuple.source, ip->saddr);
    set_ipv4(&headers->tuple.destination, ip->daddr);
    headers->tuple.protocol = ip->protocol;
    headers->tuple.ipv6 = false;
    headers->length = bpf_ntohs(ip->tot_len);
    headers->transport_offset = offset + ip->ihl * 4;
    headers->ttl = ip->ttl;
    headers->may_fragment = !(ip->frag_off & IPV4_DONT_FRAGMENT);
    headers->fragment = NOT_A_FRAGMENT;
    if (ip->frag_off & (IPV4_MORE_FRAGMENTS | IPV4_FRAGMENT_OFFSET)) {
        headers->fragment = ip->frag_off & IPV4_FRAGMENT_OFFSET ? LATER_FRAGMENT : FIRST_FRAGMENT;
        headers->fragment_id = ip->id;
        headers->fragment_offset = bpf_ntohs(ip->frag_off & IPV4_FRAGMENT_OFFSET) * 8;
        headers->fragment_protocol = ip->protocol;
    }
    return true;
}

INLINE bool parse_ipv6(bpf_context_t *ctx, u32 offset, struct headers *headers)
{
    struct ipv6hdr *ip = header_at(ctx, offset, struct ipv6hdr);
    if (!ip || ip->version != 6)
        return false;
    headers->tuple.source = *(address_t *)&ip->saddr;
    headers->tuple.destination = *(address_t *)&ip->daddr;
    // Such addresses are illegal on the wire, and would pass for IPv4 ones in our maps.
    if (is_ipv4_mapped(&headers->tuple.source) || is_ipv4_mapped(&headers->tuple.destination))
        return false;
    headers->tuple.protocol = ip->nexthdr;
    headers->tuple.ipv6 = true;
    headers->length = ip->payload_len ? bpf_ntohs(ip->payload_len) + sizeof(*ip) : 0;
    headers->transport_offset = offset + sizeof(*ip);
    headers->ttl = ip->hop_limit;
    headers->may_fragment = false;
    headers->fragment = NOT_A_FRAGMENT;
    return true;
}

INLINE bool parse_ip(bpf_context_t *ctx, u32 offset, struct headers *headers)
{
    if (ether_type(ctx) == bpf_htons(ETH_P_IP))
        return parse_ipv4(ctx, offset, headers);
    return ether_type(ctx) == bpf_htons(ETH_P_IPV6) && parse_ipv6(ctx, offset, headers);
}

// Parses the packet's own IP header, as against one that an ICMP error quotes.
INLINE bool parse_outer_ip(bpf_context_t *ctx, struct headers *headers)
{
    if (!parse_ip(ctx, headers->network_offset, headers))
        return false;
    u32 available = frame_length(ctx) - headers->network_offset;
    // A GSO packet above 64 KiB states no length.
    if (!headers->length)
        headers->length = available;
    return headers->length <= available;
}

INLINE bool is_extension_header(u8 protocol)
{
    return protocol == IPPROTO_HOPOPTS || protocol == IPPROTO_ROUTING || protocol == IPPROTO_FRAGMENT ||
           protocol == IPPROTO_DSTOPTS;
}

INLINE bool skip_extension_headers(bpf_context_t *ctx, struct headers *headers)
{
    if (!headers->tuple.ipv6)
        return true;
    LOOP (int skipped = 0; skipped <= MAX_EXTENSION_HEADERS; skipped++) {
        u8 protocol = READ_ONCE(headers->tuple.protocol);
        if (!is_extension_header(protocol) || READ_ONCE(headers->fragment) == LATER_FRAGMENT)
            return true;
        struct extension_header *extension =
            header_at(ctx, READ_ONCE(headers->transport_offset), struct extension_header);
        if (!extension)
            return false;
        headers->tuple.protocol = extension->next;
        if (protocol != IPPROTO_FRAGMENT) {
            headers->transport_offset += (extension->length + 1) * 8;
            continue;
        }
        headers->transport_offset += sizeof(*extension);
        headers->fragment =
            extension->fragment_offset & IPV6_FRAGMENT_OFFSET ? LATER_FRAGMENT : FIRST_FRAGMENT;
        headers->fragment_id = extension->fragment_id;
        headers->fragment_offset = bpf_ntohs(extension->fragment_offset & IPV6_FRAGMENT_OFFSET);
        headers->fragment_protocol = extension->next;
    }
    return false;
}

INLINE void set_ports(struct headers *headers, __be16 source, __be16 destination, enum content content)
{
    headers->tuple.source_port = source;
    headers->tuple.destination_port = destination;
    headers->content = content;
    headers->tcp_flags = 0;
}

// Parses the first eight bytes of a transport header, which are all that an ICMP error is sure to quote.
INLINE bool parse_ports(bpf_context_t *ctx, struct headers *headers)
{
    struct udp_header *udp = header_at(ctx, headers->transport_offset, struct udp_header);
    if (!udp)
        return false;
    set_ports(headers, udp->ports.source, udp->ports.destination, CONTENT_PORTS);
    headers->payload_offset = headers->transport_offset + sizeof(*udp);
    return true;
}

INLINE bool parse_tcp(bpf_context_t *ctx, struct headers *headers)
{
    struct tcp_header *tcp = header_at(ctx, headers->transport_offset, struct tcp_header);
    if (!tcp)
        return false;
    set_ports(headers, tcp->ports.source, tcp->ports.destination, CONTENT_PORTS);
    headers->tcp_flags = tcp->flags;
    headers->sequence = bpf_ntohl(tcp->sequence);
    headers->acknowledgement = bpf_ntohl(tcp->acknowledgement);
    headers->payload_offset = headers->transport_offset + (tcp->words >> 4) * 4;
    return true;
}

INLINE bool is_icmp(const struct tuple *tuple)
{
    return tuple->protocol == (tuple->ipv6 ? IPPROTO_ICMPV6 : IPPROTO_ICMP);
}

// Whether the packet cannot have crossed a router: none forwards multicast for us, and none leaves the hop
// limit at 255.
INLINE bool stays_on_link(const struct headers *headers)
{
    return headers->ttl == 255 || is_ipv6_multicast(&headers->tuple.destination);
}

INLINE enum content icmp_content(u8 type, const struct headers *headers)
{
    if (!headers->tuple.ipv6) {
        bool error =
            type == ICMP4_UNREACHABLE || type == ICMP4_TIME_EXCEEDED || type == ICMP4_PARAMETER_PROBLEM;
        return error ? CONTENT_ICMP_ERROR : CONTENT_OPAQUE;
    }
    if (type < ICMP6_ECHO)
        return CONTENT_ICMP_ERROR;
    bool discovery = (type >= ICMP6_LISTENER_QUERY && type <= ICMP6_NEIGHBOUR_ADVERTISEMENT) ||
                     type == ICMP6_LISTENER_REPORT;
    discovery = discovery && type != ICMP6_ROUTER_ADVERTISEMENT && stays_on_link(headers);
    return discovery ? CONTENT_NEIGHBOUR_DISCOVERY : CONTENT_OPAQUE;
}

INLINE bool parse_icmp(bpf_context_t *ctx, struct headers *headers)
{
    bool ipv6 = headers->tuple.ipv6;
    struct icmp_header *icmp = header_at(ctx, headers->transport_offset, struct icmp_header);
    if (!icmp)
        return false;
    if (icmp->type == (ipv6 ? ICMP6_ECHO : ICMP4_ECHO))
        set_ports(headers, icmp->id, 0, CONTENT_PORTS);
    else if (icmp->type == (ipv6 ? ICMP6_ECHO_REPLY : ICMP4_ECHO_REPLY))
        set_ports(headers, 0, icmp->id, CONTENT_ECHO_REPLY);
    else
        set_ports(headers, 0, 0, icmp_content(icmp->type, headers));
    headers->payload_offset = headers->transport_offset + sizeof(*icmp);
    return true;
}

INLINE bool parse_transport(bpf_context_t *ctx, struct headers *headers, bool quoted)
{
    u8 protocol = headers->tuple.protocol;
    if (headers->fragment == LATER_FRAGMENT) {
        set_ports(headers, 0, 0, CONTENT_LATER_FRAGMENT);
        return true;
    }
    if (protocol == IPPROTO_TCP && !quoted)
        return parse_tcp(ctx, headers);
    if (protocol == IPPROTO_TCP || protocol == IPPROTO_UDP || protocol == IPPROTO_SCTP)
        return parse_ports(ctx, headers);
    if (is_icmp(&headers->tuple))
        return parse_icmp(ctx, headers);
    set_ports(headers, 0, 0, CONTENT_OPAQUE);
    return true;
}

// Whether the IP packet is long enough for its transport header. What lies past the stated length is the
// frame's padding, which the receiver never sees.
INLINE bool holds_transport(const struct headers *headers, u32 size)
{
    return headers->transport_offset + size <= headers->network_offset + headers->length;
}

INLINE u32 payload_length(const struct headers *headers)
{
    return headers->network_offset + headers->length - headers->payload_offset;
}

// Whether no IP option or extension header stands before the transport header.
INLINE bool has_plain_header(const struct headers *headers)
{
    return headers->transport_offset == headers->network_offset + ip_header_size(headers->tuple.ipv6);
}

// How much of its transport header `parse_transport` has read.
INLINE u32 transport_size(const struct headers *headers)
{
    if (headers->content == CONTENT_LATER_FRAGMENT)
        return 0;
    if (headers->tuple.protocol == IPPROTO_TCP)
        return sizeof(struct tcp_header);
    return headers->content == CONTENT_OPAQUE && !is_icmp(&headers->tuple) ? 0 : sizeof(struct udp_header);
}

// Parses unfragmented TCP and UDP whose headers are in the linear data. The rest is for STAGE_SLOW_PARSE.
INLINE bool fast_parse(bpf_context_t *ctx, struct headers *headers)
{
    if (!parse_outer_ip(ctx, headers) || headers->fragment != NOT_A_FRAGMENT)
        return false;
    if (headers->tuple.protocol == IPPROTO_TCP)
        return holds_transport(headers, sizeof(struct tcp_header)) && parse_tcp(ctx, headers);
    return headers->tuple.protocol == IPPROTO_UDP && holds_transport(headers, sizeof(struct udp_header)) &&
           parse_ports(ctx, headers);
}

// Whether this is a TCP SYN.
INLINE bool is_opening(const struct headers *headers)
{
    return (headers->tcp_flags & (TCP_SYN | TCP_ACK | TCP_RST)) == TCP_SYN;
}

// Whether the packet can be the first of a connection, as all can but TCP's from mid-connection.
INLINE bool may_open(const struct headers *headers)
{
    return headers->tuple.protocol != IPPROTO_TCP || is_opening(headers);
}
