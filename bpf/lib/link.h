// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// Links that are not plain Ethernet: bridges, and those with another header or none.
#include "stage.h"

// What a hook knows of its link, in skb->cb[1]. Releases that do not set it leave anything there.
#define ETHERNET_LINK 0xd9a70000
#define BRIDGED_LINK (ETHERNET_LINK | 0x100)
#define LINK_WITH_HEADER(length) (ETHERNET_LINK | 0x200 | (length))
#define BEHIND_GRE 0x400 // that header is GRE's
#define LONGEST_LINK_HEADER 0xff

// The length of a link header that is not Ethernet's. Mostly there is none, as with WireGuard and tun. GRE
// and InfiniBand have one, which shows only as the difference between the frame's length and the IP packet's.
INLINE u32 link_header_length(struct __sk_buff *skb)
{
    bool ipv6 = skb->protocol == bpf_htons(ETH_P_IPV6);
    __be16 stated = 0;
    u32 field = ipv6 ? offsetof(struct ipv6hdr, payload_len) : offsetof(struct iphdr, tot_len);
    bpf_skb_load_bytes_relative(skb, field, &stated, sizeof(stated), BPF_HDR_START_NET);
    u32 length = skb->len - bpf_ntohs(stated) - (ipv6 ? sizeof(struct ipv6hdr) : 0);
    if (length > LONGEST_LINK_HEADER)
        return 0;
    // The difference may be padding instead.
    __be16 found = 0;
    bpf_skb_load_bytes(skb, length + field, &found, sizeof(found));
    return found == stated ? length : 0;
}

INLINE u32 link_kind(u32 link)
{
    return link & ~LONGEST_LINK_HEADER;
}

INLINE void set_link_type(struct packet_context *packet, u32 link)
{
    packet->bridged = link == BRIDGED_LINK;
    packet->headers.network_offset = (link_kind(link) & ~BEHIND_GRE) == LINK_WITH_HEADER(0) ? link : ETH_HLEN;
}

INLINE bool is_behind_gre(u32 link)
{
    return link_kind(link) == LINK_WITH_HEADER(BEHIND_GRE);
}

// Whether the packet has a link header that BPF cannot take off, so that it can only go on the way it was
// going.
INLINE bool has_fixed_header(struct __sk_buff *skb, const struct headers *headers)
{
    return headers->network_offset && headers->network_offset != ETH_HLEN && !is_behind_gre(skb->cb[1]);
}

// Adds an Ethernet header if there is none. Redirects take Ethernet frames, and strip the header again for a
// link without. The offsets in `headers` are wrong afterwards.
INLINE bool ensure_ethernet(struct __sk_buff *skb, const struct headers *headers)
{
    if (headers->network_offset)
        return headers->network_offset == ETH_HLEN;
    __be16 type = skb->protocol;
    return bpf_skb_change_head(skb, ETH_HLEN, 0) == 0 &&
           bpf_skb_store_bytes(skb, offsetof(struct ethhdr, h_proto), &type, sizeof(type), 0) == 0;
}

// Lets a packet in on this link once more, which makes netfilter forget it.
INLINE int reenter(struct __sk_buff *skb, u32 ifindex, u16 tag)
{
    skb->tc_index = tag;
    return bpf_redirect(ifindex, BPF_F_INGRESS);
}

// Whether the packet must lose its outer headers before it can take this hop.
INLINE bool must_strip_gre(u32 link, const struct hop *hop)
{
    return is_behind_gre(link) && hop->kind != HOP_CONTINUE;
}

// Starts an unchanged packet over without its outer headers, which a redirect to a GRE link takes off.
INLINE int strip_gre(struct __sk_buff *skb)
{
    return reenter(skb, skb->ifindex, STRIPPED_OF_GRE);
}
