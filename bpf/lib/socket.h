// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// Looking up the node's own sockets.
#include "packet_context.h"

// The state of the node's socket that would receive a packet with this tuple, or 0. A UDP socket counts as
// listening.
INLINE u32 socket_state(struct __sk_buff *skb, const struct tuple *tuple)
{
    struct bpf_sock_tuple wanted = {};
    u32 size = sizeof(wanted.ipv6);
    if (tuple->ipv6) {
        *(address_t *)wanted.ipv6.saddr = tuple->source;
        *(address_t *)wanted.ipv6.daddr = tuple->destination;
        wanted.ipv6.sport = tuple->source_port;
        wanted.ipv6.dport = tuple->destination_port;
    } else {
        wanted.ipv4.saddr = tuple->source.words[3];
        wanted.ipv4.daddr = tuple->destination.words[3];
        wanted.ipv4.sport = tuple->source_port;
        wanted.ipv4.dport = tuple->destination_port;
        size = sizeof(wanted.ipv4);
    }
    if (tuple->protocol == IPPROTO_UDP) {
        struct bpf_sock *bound = bpf_sk_lookup_udp(skb, &wanted, size, BPF_F_CURRENT_NETNS, 0);
        if (!bound)
            return 0;
        bpf_sk_release(bound);
        return BPF_TCP_LISTEN;
    }
    struct bpf_sock *socket = tuple->protocol == IPPROTO_TCP
                                  ? bpf_skc_lookup_tcp(skb, &wanted, size, BPF_F_CURRENT_NETNS, 0)
                                  : NULL;
    if (!socket)
        return 0;
    u32 state = socket->state;
    bpf_sk_release(socket);
    return state;
}
