// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// The VXLAN link's own packets. The kernel wraps and unwraps them; we only decide who may send any.
#include "packet_context.h"

INLINE bool is_for_tunnel_port(const struct tuple *tuple, const struct settings *settings)
{
    return tuple->destination_port == settings->tunnel_port && tuple->protocol == IPPROTO_UDP &&
           settings->tunnel_port;
}

// Whether this is a tunnel packet between this node and a known one.
INLINE bool is_tunnel_packet(struct tuple *tuple, const struct settings *settings)
{
    if (!is_for_tunnel_port(tuple, settings))
        return false;
    bool arriving = tuple->origin == ORIGIN_NETWORK;
    address_t *here = arriving ? &tuple->destination : &tuple->source;
    address_t *there = arriving ? &tuple->source : &tuple->destination;
    return same_address(here, &settings->tunnel_address) && tunnel_peers.lookup(there);
}
