// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// The state of the packet in hand.
//
// It lives in a per-CPU map: that survives tail calls, spares the 512-byte stack, and keeps the
// verifier from following every value down every path.
#include "maps.h"
#include "packet.h"

#define MAX_QUOTE 256

enum hook {
    FROM_POD,
    TO_POD,
    FROM_UPLINK,
    TO_UPLINK,
    TO_LOOPBACK,
};

enum verdict {
    VERDICT_TRACK,
    VERDICT_IGNORE, // none of our business
    VERDICT_DROP,
    VERDICT_REFUSE,
};

// What is to become of a new flow.
struct plan {
    struct tuple translated; // its origin is where replies will come from
    struct hop hop;
    struct hop reply_hop;
    u32 client_pod;
    u32 server_pod;
    u32 backend_hash;
    u32 affinity_id;
    u32 affinity_seconds;
    u8 verdict;
    u8 reason;
    u8 place; // of the translated destination
    u8 to_service;
    u8 new_port;     // pick a source port, rather than keep it if it is free
    u8 shares_ports; // the source address is one that the node's sockets use too
} __attribute__((aligned(8)));

struct work {
    struct headers headers;
    struct plan plan;
    struct flow_reference flow;
    u64 now;
    u32 epoch;
    u8 hook;
    u8 reason; // for STAGE_ANSWER
    u16 mtu;   // likewise
    struct flow_reference victim;
    u64 victim_last_seen;
    u64 best_score;
    u32 best_backend;
    u32 errors_second; // these two outlast the packet, to limit the ICMP errors that strangers get
    u32 errors_sent;
    struct headers quoted;
    struct bpf_fib_lookup route;
    u32 quote[MAX_QUOTE / 4];
};

BPF_TABLE("percpu_array", u32, struct work, work_area, 1);

INLINE struct work *get_work(void)
{
    u32 only = 0;
    return work_area.lookup(&only);
}

INLINE enum origin origin_at(enum hook hook)
{
    return hook == FROM_POD ? ORIGIN_POD : hook == FROM_UPLINK ? ORIGIN_NETWORK : ORIGIN_STACK;
}

INLINE bool at_pod(const struct work *work)
{
    return work->hook == FROM_POD || work->hook == TO_POD;
}

// The epoch moves about once a second, and whenever the agent changes something that flows rely on.
INLINE void read_clock(struct work *work, const struct settings *settings)
{
    work->now = bpf_ktime_get_coarse_ns();
    work->epoch = (work->now >> 30) + settings->generation;
}
