// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// Links that are not plain Ethernet: bridges, and those with another header or none.
#include "stage.h"

// What a hook knows of its link, in skb->cb[1]. Releases that do not set it leave anything there.
#define ETHERNET_LINK 0xd9a70000
#define BRIDGED_LINK (ETHERNET_LINK | 0x100)
#define LINK_WITH_HEADER(length) (ETHERNET_LINK | 0x200 | (length))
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

INLINE void set_link_type(struct packet_context *packet, u32 link)
{
    packet->bridged = link == BRIDGED_LINK;
    packet->headers.network_offset = (link & ~LONGEST_LINK_HEADER) == LINK_WITH_HEADER(0) ? link : ETH_HLEN;
}

// Whether the link has a header other than Ethernet's. BPF cannot take that off, so the packet can only go on
// the way it was going.
INLINE bool has_foreign_header(const struct headers *headers)
{
    return headers->network_offset && headers->network_offset != ETH_HLEN;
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
