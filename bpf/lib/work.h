// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// The state of the packet in hand.
//
// It lives in a per-CPU map: that survives tail calls, spares the 512-byte stack, and keeps the
// verifier from following every value down every path.
#include "maps.h"
#include "packet.h"

#define MAX_QUOTE 256

struct allowance {
    u32 second;
    u32 used;
};

// A search for a slot.
struct search {
    u64 victim_last_seen;
    u32 share; // of the new flow's client
    u32 first; // these two are the slots to try after the array
    u32 count;
    u8 is_within_share;
    u8 holds_most; // of the extra slots in use
    u8 is_full;
    u8 is_crowded;
    u8 victim_state; // before it was seized
    u8 failures;
    u32 blank[sizeof(struct flow) / sizeof(u32)]; // a free slot; a per-CPU map may not hold its lock
};

struct work {
    struct headers headers;
    struct plan plan __attribute__((aligned(8)));
    struct flow_reference flow;
    struct tuple dialled;  // for STAGE_JUDGE: the client's side of the flow
    struct tuple detoured; // what a reply answers, as conntrack knows it on the detour
    u64 now;
    u64 tick;          // at which `now` was read
    u32 previous_slot; // for STAGE_CARRY
    u32 epoch;
    u8 hook;
    u8 bridged;       // it came in through a bridge, so netfilter may have seen it before this hook
    u8 reason;        // for STAGE_DROP
    u8 answers;       // likewise
    u8 reviewing;     // for STAGE_JUDGE: the flow exists already
    u8 keeps_port;    // for STAGE_COMMIT: the client's source port is tried first
    u8 port_attempts; // likewise
    u8 lacks_mac;     // of the next hop in `route`
    u8 traced_from_socket;
    u16 mtu; // for STAGE_ANSWER
    struct flow_reference victim;
    struct run contest;
    u64 best_score;
    u32 best_backend;
    struct allowance icmp_errors; // these two outlast the packet
    struct allowance drop_records;
    struct search search;
    struct headers quoted;
    struct bpf_fib_lookup route;
    u32 quote[MAX_QUOTE / 4];
    struct dns_question question;
};

BPF_TABLE("percpu_array", u32, struct work, work_area, 2);

INLINE struct work *get_work(void)
{
    u32 only = 0;
    return work_area.lookup(&only);
}

// A trace runs outside the network's interrupts, which may come at any moment and use the other one.
INLINE struct work *get_trace_work(void)
{
    u32 second = 1;
    return work_area.lookup(&second);
}

INLINE bool spend(struct allowance *allowance, u32 per_second, u64 now)
{
    u32 second = now >> 30;
    if (allowance->second != second)
        *allowance = (struct allowance){.second = second};
    return allowance->used++ < per_second;
}

INLINE enum origin origin_at(enum hook hook)
{
    return hook == HOOK_FROM_POD ? ORIGIN_POD : hook == HOOK_FROM_UPLINK ? ORIGIN_NETWORK : ORIGIN_STACK;
}

INLINE bool at_pod(const struct work *work)
{
    return work->hook == HOOK_FROM_POD || work->hook == HOOK_TO_POD;
}

// The epoch moves about once a second, and whenever the agent changes something that flows rely on.
INLINE void read_clock(struct work *work, const struct settings *settings)
{
    // The coarse clock moves once a tick. Reading it is a call, and reading the tick is not.
    u64 tick = bpf_jiffies64();
    if (tick != work->tick) {
        work->tick = tick;
        work->now = bpf_ktime_get_coarse_ns();
    }
    work->epoch = (work->now >> 30) + settings->generation;
}
