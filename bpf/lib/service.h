// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// Services: from the address that was dialled to a backend.
#include "work.h"

#define BACKEND_SEARCH_STEPS 24

INLINE struct frontend *find_frontend(const struct tuple *tuple)
{
    struct frontend_key key = {
        .address = tuple->destination,
        .port = tuple->destination_port,
        .protocol = tuple->protocol,
    };
    return frontends.lookup(&key);
}

INLINE struct backend *backend_at(u32 index)
{
    return backends.lookup(&index);
}

INLINE struct backend *pick_backend(const struct frontend *frontend)
{
    return frontend->count ? backend_at(frontend->first + bpf_get_prandom_u32() % frontend->count) : NULL;
}

// The last backend whose hash is at most `hash`, or else the first. No branch depends on the data,
// so the verifier has one path to follow rather than a tree.
INLINE struct backend *search_backends(const struct frontend *frontend, u32 hash)
{
    u64 first = frontend->first, count = frontend->count;
    LOOP (int step = 0; step < BACKEND_SEARCH_STEPS && count > 1; step++) {
        u64 half = count / 2;
        struct backend *middle = backend_at(first + half);
        if (!middle)
            return NULL;
        u64 beyond = (u64)hash - middle->hash;
        asm volatile("%0 s>>= 63" : "+r"(beyond));
        first += half & ~beyond;
        count -= half;
    }
    return count ? backend_at(first) : NULL;
}

// Whether the flow goes where a new one might: to a current backend if a Service was dialled.
INLINE bool follows_service(const struct flow *flow)
{
    struct frontend *frontend = find_frontend(&flow->sides[0].key);
    if (!frontend || !flow->to_service)
        return !frontend && !flow->to_service;
    const struct tuple *server = &flow->sides[1].key;
    struct backend *backend = search_backends(frontend, flow->backend_hash);
    return backend && same_address(&backend->address, &server->source) &&
           backend->port == server->source_port;
}
