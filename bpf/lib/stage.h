// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// Handing a packet on: to a later stage by tail call, or to another of our hooks.
#include "work.h"

// Notes to the next hook, in skb->tc_index. That hook may be of another release.
#define ALREADY_HANDLED 0xd9a7
#define BOUND_FOR_POD 0xd9a8
#define LEFT_AN_UPLINK 0xd9a9 // the link below it, if hooked too, has nothing to do
#define TRACED 0xd9aa
#define SKIPPED_BRIDGE 0xd9ab // it comes in on a bridge, but netfilter has yet to see it
#define DETOURED_REPLY 0xd9ac
#define TO_BE_ROUTED 0xd9ad // it comes in on a link only to be rid of the stack's route

// The loader puts the program `stage_x` at STAGE_X, if there is one.
enum stage {
    STAGE_SUCCESSOR, // the `take_over` of a later load, of any release; so this stays first
    STAGE_CARRY,
    STAGE_UNUSUAL,
    STAGE_ICMP_ERROR,
    STAGE_REVIEW,
    STAGE_DECIDE,
    STAGE_JUDGE,
    STAGE_MAKE_ROOM,
    STAGE_FILL,
    STAGE_COMMIT,
    STAGE_DELIVER,
    STAGE_DROP,
    STAGE_ANSWER,
    STAGE_DNS_QUERY,
    STAGE_UPLINK,
    STAGE_REROUTE,
};

BPF_PROG_ARRAY(stages, 16);

INLINE int go_to(struct __sk_buff *skb, u32 stage)
{
    stages.call(skb, stage);
    // The kernel empties the array if its pin is lost. That must not cut the node itself off.
    struct work *work = get_work();
    count_drop(DROP_INTERNAL);
    return work && at_pod(work) ? TC_ACT_SHOT : PASS;
}

INLINE int drop(struct __sk_buff *skb, struct work *work, enum drop_reason reason)
{
    work->reason = reason;
    work->answers = false;
    return go_to(skb, STAGE_DROP);
}

// Drops the packet, and tells its sender why.
INLINE int refuse(struct __sk_buff *skb, struct work *work, enum drop_reason reason)
{
    work->reason = reason;
    work->answers = true;
    return go_to(skb, STAGE_DROP);
}

// Whether the packet comes from a pod that does not own its source address.
INLINE bool is_spoofed(struct __sk_buff *skb, struct work *work)
{
    return work->hook == HOOK_FROM_POD && pod_of(&work->headers.tuple.source) != skb->ifindex;
}

// Takes any note of ours off the packet.
INLINE bool was_handled(struct __sk_buff *skb)
{
    u32 note = skb->tc_index;
    if (note - ALREADY_HANDLED <= TO_BE_ROUTED - ALREADY_HANDLED)
        skb->tc_index = 0;
    return note == ALREADY_HANDLED;
}
