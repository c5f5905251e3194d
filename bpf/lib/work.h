// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// The state of the packet in hand, and the stages that it is handed between.
//
// It lives in a per-CPU map: that survives tail calls, spares the 512-byte stack, and keeps the
// verifier from following every value down every path.
#include "packet.h"

#define MAX_QUOTE 256

// In skb->tc_index: this packet was redirected by us, and the next hook leaves it alone.
#define ALREADY_HANDLED 0xd9a7

enum hook {
    FROM_POD,
    TO_POD,
    FROM_UPLINK,
    TO_UPLINK,
};

// Tail calls. The loader puts the program `stage_x` at STAGE_X.
enum stage {
    STAGE_UNUSUAL,
    STAGE_ICMP_ERROR,
    STAGE_REVIEW,
    STAGE_OPEN,
    STAGE_DELIVER,
    STAGE_ANSWER,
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
    struct headers quoted;
    struct bpf_fib_lookup route;
    u32 quote[MAX_QUOTE / 4];
};

BPF_TABLE("percpu_array", u32, struct work, work_area, 1);
BPF_PROG_ARRAY(stages, 16);

INLINE struct work *get_work(void)
{
    u32 only = 0;
    return work_area.lookup(&only);
}

INLINE int go_to(struct __sk_buff *skb, u32 stage)
{
    stages.call(skb, stage);
    return drop(DROP_INTERNAL);
}

// Drops the packet, and tells its sender why.
INLINE int refuse(struct __sk_buff *skb, struct work *work, enum drop_reason reason)
{
    work->reason = reason;
    return go_to(skb, STAGE_ANSWER);
}

INLINE enum origin origin_at(enum hook hook)
{
    return hook == FROM_POD ? ORIGIN_POD : hook == FROM_UPLINK ? ORIGIN_NETWORK : ORIGIN_STACK;
}

INLINE bool at_pod(const struct work *work)
{
    return work->hook == FROM_POD || work->hook == TO_POD;
}

// Whether the packet comes from a pod that does not own its source address.
INLINE bool is_spoofed(struct __sk_buff *skb, struct work *work)
{
    return work->hook == FROM_POD && pod_of(&work->headers.tuple.source) != skb->ifindex;
}

// The epoch moves about once a second, and whenever the agent changes something that flows rely on.
INLINE void read_clock(struct work *work, const struct settings *settings)
{
    work->now = bpf_ktime_get_coarse_ns();
    work->epoch = (work->now >> 30) + settings->generation;
}

INLINE bool was_handled(struct __sk_buff *skb)
{
    if (skb->tc_index != ALREADY_HANDLED)
        return false;
    skb->tc_index = 0;
    return true;
}
