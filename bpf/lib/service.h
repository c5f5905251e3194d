// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// Services: from the address that was dialled to a backend.
#include "socket.h"

#define BACKEND_SEARCH_STEPS 24

// Up to this many backends share connections from outside exactly evenly.
#define RENDEZVOUS_WINDOW 64

INLINE struct frontend_key frontend_key_of(const struct tuple *tuple)
{
    return (struct frontend_key){
        .address = tuple->destination,
        .port = tuple->destination_port,
        .protocol = tuple->protocol,
    };
}

INLINE struct frontend *find_frontend(const struct tuple *tuple)
{
    struct frontend_key key = frontend_key_of(tuple);
    return frontends.lookup(&key);
}

// Finds the frontend that is to translate this tuple. As under kube-proxy, a frontend gives way to the node's
// own server if the operator's rules leave its traffic untracked. That is how node-local-dns works.
INLINE struct frontend *find_serving_frontend(struct __sk_buff *skb, const struct tuple *tuple)
{
    struct frontend_key key = frontend_key_of(tuple);
    struct frontend *frontend = frontends.lookup(&key);
    bool gives_way = frontend && untracked.lookup(&key) && socket_state(skb, tuple);
    return gives_way ? NULL : frontend;
}

INLINE bool is_cluster_ip(const address_t *address)
{
    address_t key = *address;
    return cluster_ips.lookup(&key) != NULL;
}

// Whether a tuple without a frontend is for a port that its ClusterIP lacks. A ClusterIP that is also the
// node's address, as node-local-dns makes it, does not count.
INLINE bool is_missing_port(const struct tuple *tuple)
{
    return is_cluster_ip(&tuple->destination) && place_of(&tuple->destination, tuple->ipv6) == PLACE_OUTSIDE;
}

INLINE bool allows_source(const struct frontend *frontend, const struct tuple *tuple)
{
    if (!frontend->has_source_ranges)
        return true;
    struct source_range key = {
        .length = 8 * (sizeof(key) - sizeof(key.length)),
        .frontend = frontend_key_of(tuple),
        .address = tuple->source,
    };
    return source_ranges.lookup(&key) != NULL;
}

// The backends for this client: those for outsiders, or those for the node and its pods. A packet from the
// stack may be an outsider's too, if it came in by a link that is not hooked.
INLINE struct run run_for(const struct frontend *frontend, const struct tuple *tuple)
{
    bool forwarded = frontend->has_outsider_run && tuple->origin == ORIGIN_STACK &&
                     !is_ipv4_loopback(&tuple->source) && !is_here(place_of(&tuple->source, tuple->ipv6));
    return tuple->origin == ORIGIN_NETWORK || forwarded ? frontend->outsiders : frontend->insiders;
}

INLINE struct backend *backend_at(u32 index)
{
    return backends.lookup(&index);
}

// The index of the last backend whose hash is at most `hash`, or else of the first. No branch
// depends on the data, so the verifier has one path to follow rather than a tree.
INLINE u32 search_run(struct run run, u32 hash)
{
    u64 first = run.first, count = run.count;
    LOOP (int step = 0; step < BACKEND_SEARCH_STEPS && count > 1; step++) {
        u64 half = count / 2;
        struct backend *middle = backend_at(first + half);
        u64 beyond = (u64)hash - (middle ? middle->hash : 0);
        asm volatile("%0 s>>= 63" : "+r"(beyond));
        first += half & ~beyond;
        count -= half;
    }
    return first;
}

INLINE struct backend *find_in_run(struct run run, u32 hash, const address_t *address, __be16 port)
{
    struct backend *backend = run.count ? backend_at(search_run(run, hash)) : NULL;
    return backend && same_address(&backend->address, address) && backend->port == port ? backend : NULL;
}

// Rendezvous hashing: the backend that scores highest with this client wins, so every node picks
// the same one, and a change of backends moves only its share of the flows. In a long run only the
// backends that follow the client's own hash compete, so no Service needs a table.
INLINE struct backend *pick_consistently(struct packet_context *packet, struct run run)
{
    // Without the destination, since a node port has another address on each node.
    const struct tuple *tuple = &packet->headers.tuple;
    const u64 *source = (const u64 *)&tuple->source;
    u64 client = mix_hash(mix_hash(mix_hash(source[0]) + source[1]) + tuple->source_port);

    u32 start = run.count > RENDEZVOUS_WINDOW ? search_run(run, client) - run.first : 0;
    packet->rendezvous.best_score = 0;
    packet->rendezvous.best_backend = run.first;
    packet->rendezvous.run = run;
    LOOP (u64 offset = 0; offset < RENDEZVOUS_WINDOW; offset++) {
        // Read anew, or LLVM merges the two bounds into one that older verifiers cannot follow.
        u32 count = READ_ONCE(packet->rendezvous.run.count);
        if (offset >= count)
            break;
        u32 index = READ_ONCE(packet->rendezvous.run.first) + (start + offset) % count;
        struct backend *backend = backend_at(index);
        u64 score = backend ? mix_hash(client + backend->hash) : 0;
        if (score > READ_ONCE(packet->rendezvous.best_score)) {
            packet->rendezvous.best_score = score;
            packet->rendezvous.best_backend = index;
        }
    }
    return backend_at(READ_ONCE(packet->rendezvous.best_backend));
}

// The backend to which session affinity ties this client, if it is still in the run.
INLINE struct backend *recall_backend(struct packet_context *packet, const struct frontend *frontend,
                                      struct run run)
{
    struct affinity_key key = {.client = packet->headers.tuple.source, .id = frontend->affinity_id};
    struct affinity *last = affinities.lookup(&key);
    if (!last || (s64)(packet->now - last->last_used) > (s64)(frontend->affinity_seconds * SECOND) ||
        last->client_pod != pod_of(&key.client))
        return NULL;
    return find_in_run(run, last->hash, &last->address, last->port);
}

INLINE void remember_backend(struct packet_context *packet)
{
    const struct plan *plan = &packet->plan;
    struct affinity_key key = {.client = packet->headers.tuple.source, .id = plan->affinity_id};
    struct affinity choice = {
        .last_used = packet->now,
        .expires = packet->now + plan->affinity_seconds * SECOND,
        .address = plan->translated.destination,
        .port = plan->translated.destination_port,
        .hash = plan->backend_hash,
        .client_pod = plan->client_pod,
    };
    affinities.update(&key, &choice);
}

// Picks by session affinity, or else by hash for clients in the network and at random for local ones.
INLINE struct backend *pick_backend(struct packet_context *packet, const struct frontend *frontend)
{
    struct run run = run_for(frontend, &packet->headers.tuple);
    if (!run.count)
        return NULL;
    struct backend *backend = frontend->affinity_seconds ? recall_backend(packet, frontend, run) : NULL;
    if (backend)
        return backend;
    if (READ_ONCE(packet->headers.tuple.origin) == ORIGIN_NETWORK)
        return pick_consistently(packet, run);
    return backend_at(run.first + bpf_get_prandom_u32() % run.count);
}

// Whether the frontend leads to the sender of this tuple, as a host port or a node port may.
INLINE bool leads_to_sender(const struct frontend *frontend, const struct tuple *tuple)
{
    LOOP (u32 offset = 0; offset < RENDEZVOUS_WINDOW && offset < READ_ONCE(frontend->outsiders.count);
          offset++) {
        struct backend *backend = backend_at(READ_ONCE(frontend->outsiders.first) + offset);
        if (backend &&
            !(address_difference(&backend->address, &tuple->source) | (backend->port ^ tuple->source_port)))
            return true;
    }
    return false;
}

// Whether the flow goes where a new one might: to a current backend if a Service was dialled.
INLINE bool follows_service(struct __sk_buff *skb, const struct flow *flow)
{
    const struct tuple *client = &flow->sides[ORIGINAL].key, *server = &flow->sides[REPLY].key;
    struct frontend *frontend = find_serving_frontend(skb, client);
    if (!frontend || !flow->to_service)
        return !frontend && !flow->to_service && !is_missing_port(client);
    return find_in_run(run_for(frontend, client), flow->backend_hash, &server->source, server->source_port);
}
