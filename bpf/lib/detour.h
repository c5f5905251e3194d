// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// The detour, by which Service traffic from the network passes the operator's netfilter rules.
//
// Such a packet goes up to the stack untranslated, with a note. After the operator's rules, one of ours
// has conntrack send it to the detour's address, which is routed into a veth pair. It gets its own
// destination back on the way in, and at the far end it is handled as if it had just arrived. Replies go
// back through the pair, from the detour's address. dataplane/ebpf/coexistence/detour.py sets all of that up.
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

INLINE bool has_yet_to_detour(struct __sk_buff *skb, const struct work *work, const struct settings *settings)
{
    return work->hook == HOOK_FROM_UPLINK && detours_family(settings, work->headers.tuple.ipv6) &&
           !is_on_detour(skb, settings);
}

INLINE int begin_detour(struct __sk_buff *skb, const struct work *work)
{
    if (work->bridged)
        return reenter(skb, skb->ifindex, SKIPPED_BRIDGE);
    skb->priority = DETOUR_PRIORITY;
    return PASS;
}

INLINE bool is_detour_address(const struct settings *settings, const address_t *address, bool ipv6)
{
    struct link *detour = detours_family(settings, ipv6) ? find_link(settings->detour_ifindex) : NULL;
    return detour && same_address(address, of_family(detour->sources, ipv6));
}

// For a packet on the detour that is about to become its own answer.
INLINE bool address_to_detour(struct __sk_buff *skb, struct work *work)
{
    struct tuple *tuple = &work->headers.tuple;
    struct link *detour = find_link(skb->ifindex);
    if (!detour ||
        !rewrite_addresses(skb, &work->headers, &tuple->source, of_family(detour->sources, tuple->ipv6)))
        return false;
    tuple->destination = *of_family(detour->sources, tuple->ipv6);
    return true;
}

// Notes which way a client's packet has come. Its replies then take the same.
INLINE void follow_client(struct __sk_buff *skb, const struct work *work, const struct settings *settings,
                          struct flow *flow)
{
    bool detoured = is_on_detour(skb, settings);
    if (work->flow.side || flow->sides[0].detoured == detoured)
        return;
    flow->sides[0].detoured = detoured;
    flow->sides[0].reviewed = flow->sides[1].reviewed = work->epoch - 1;
    if (detoured)
        flow->sides[1].hop.kind = HOP_NETWORK;
}

// If the packet in hand is a reply that must take the detour, this points its hop there and returns
// what it answers. The hop keeps the MTU of the way that the reply may take afterwards.
INLINE struct tuple *reply_by_detour(struct work *work, const struct settings *settings, struct flow *flow)
{
    const struct side *client = &flow->sides[0];
    if (!work->flow.side || !client->detoured || !detours_family(settings, client->key.ipv6))
        return NULL;
    struct link *detour = find_link(settings->detour_ifindex);
    if (!detour)
        return NULL;
    flow->sides[1].hop = (struct hop){
        .kind = HOP_NETWORK,
        .ifindex = settings->detour_ifindex,
        .destination_mac = detour->mac,
        .source_mac = detour->mac,
        .mtu = flow->sides[1].hop.mtu,
    };
    work->detoured = client->key;
    work->detoured.destination = *of_family(detour->sources, client->key.ipv6);
    return &work->detoured;
}

INLINE int note_if_detoured(struct __sk_buff *skb, bool is_detoured_reply, int action)
{
    if (is_detoured_reply)
        skb->tc_index = DETOURED_REPLY;
    return action;
}
