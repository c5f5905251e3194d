// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// Only a datagram's first fragment carries the ports, so it leaves them for the others.
#include "work.h"

#define FRAGMENT_TIMEOUT (30 * SECOND)

INLINE void share_fragment_ports(struct work *work)
{
    struct headers *headers = &work->headers;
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
            .expires = work->now + FRAGMENT_TIMEOUT,
            .source_port = tuple->source_port,
            .destination_port = tuple->destination_port,
            .protocol = tuple->protocol,
        };
        fragments.update(&key, &ports);
        return;
    }
    struct fragment_ports *first = fragments.lookup(&key);
    if (first && work->now < first->expires) {
        tuple->source_port = first->source_port;
        tuple->destination_port = first->destination_port;
        tuple->protocol = first->protocol;
    }
}
