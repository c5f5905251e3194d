// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// The detour, by which Service traffic from the network passes the operator's netfilter rules.
//
// Such a packet goes up to the stack untranslated, with DETOUR_PRIORITY. After the operator's rules, one of
// ours has conntrack send it to the detour's address, which is routed into a veth pair. It gets its own
// destination back on the way in, and at the far end it is handled as if it had just arrived. Replies go back
// through the pair, from the detour's address. dataplane/ebpf/coexistence/detour.py sets all of that up.
#include "link.h"
#include "rewrite.h"

INLINE bool detours_family(const struct settings *settings, bool ipv6)
{
    return ipv6 ? settings->detours[1] : settings->detours[0];
}

INLINE bool is_on_detour(struct __sk_buff *skb, const struct settings *settings)
{
    return skb->ifindex == settings->detour_ifindex;
}

INLINE bool has_yet_to_detour(struct __sk_buff *skb, const struct packet_context *packet,
                              const struct settings *settings)
{
    return packet->hook == HOOK_FROM_UPLINK && detours_family(settings, packet->headers.tuple.ipv6) &&
           !is_on_detour(skb, settings);
}

INLINE int begin_detour(struct __sk_buff *skb, const struct packet_context *packet)
{
    if (packet->bridged)
        return reenter(skb, skb->ifindex, SKIPPED_BRIDGE);
    skb->priority = DETOUR_PRIORITY;
    return PASS;
}

INLINE bool is_detour_address(const struct settings *settings, const address_t *address, bool ipv6)
{
    struct link *detour = detours_family(settings, ipv6) ? find_link(settings->detour_ifindex) : NULL;
    return detour && same_address(address, of_family(detour->sources, ipv6));
}

// Readdresses a packet to the detour before it becomes its own answer, so that conntrack knows the answer.
INLINE bool address_to_detour(struct __sk_buff *skb, struct packet_context *packet)
{
    struct tuple *tuple = &packet->headers.tuple;
    struct link *detour = find_link(skb->ifindex);
    if (!detour ||
        !rewrite_addresses(skb, &packet->headers, &tuple->source, of_family(detour->sources, tuple->ipv6)))
        return false;
    tuple->destination = *of_family(detour->sources, tuple->ipv6);
    return true;
}

// Records whether a client's packet has come by the detour, so that its replies take the same way.
INLINE void record_client_path(struct __sk_buff *skb, const struct packet_context *packet,
                               const struct settings *settings, struct flow *flow)
{
    bool detoured = is_on_detour(skb, settings);
    if (is_reply(packet) || flow->sides[ORIGINAL].detoured == detoured)
        return;
    flow->sides[ORIGINAL].detoured = detoured;
    flow->sides[ORIGINAL].valid_epoch = flow->sides[REPLY].valid_epoch = packet->epoch - 1;
    if (detoured)
        flow->sides[REPLY].hop.kind = HOP_NETWORK;
}

// If the packet is a reply that must take the detour, points its hop there and returns the tuple that it
// answers. The hop keeps the MTU of the way that the reply may take afterwards.
INLINE struct tuple *reply_by_detour(struct packet_context *packet, const struct settings *settings,
                                     struct flow *flow)
{
    const struct side *client = &flow->sides[ORIGINAL];
    if (!is_reply(packet) || !client->detoured || !detours_family(settings, client->key.ipv6))
        return NULL;
    struct link *detour = find_link(settings->detour_ifindex);
    if (!detour)
        return NULL;
    flow->sides[REPLY].hop = (struct hop){
        .kind = HOP_NETWORK,
        .ifindex = settings->detour_ifindex,
        .destination_mac = detour->mac,
        .source_mac = detour->mac,
        .mtu = flow->sides[REPLY].hop.mtu,
    };
    packet->detoured_request = client->key;
    packet->detoured_request.destination = *of_family(detour->sources, client->key.ipv6);
    return &packet->detoured_request;
}

INLINE int tag_if_detoured(struct __sk_buff *skb, bool is_detoured_reply, int action)
{
    if (is_detoured_reply)
        skb->tc_index = DETOURED_REPLY;
    return action;
}
