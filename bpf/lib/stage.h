// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// Handing a packet on: to a later stage by tail call, or to another of our hooks.
#include "packet_context.h"
#include "tags.h"

// The loader puts the program `stage_x` at STAGE_X, if there is one.
enum stage {
    STAGE_SUCCESSOR,  // the `take_over` of a later load, of any release; so this stays first
    STAGE_MIGRATE,    // moves the packet's flow out of the previous table
    STAGE_SLOW_PARSE, // parses all but plain TCP and UDP
    STAGE_ICMP_ERROR, // translates and forwards an error about a flow
    STAGE_REVALIDATE, // checks that a known flow is still right
    STAGE_DECIDE,     // plans a new flow
    STAGE_POLICY,     // applies network policy
    STAGE_ALLOCATE,   // finds a slot for the new flow
    STAGE_FILL,       // writes the plan into the slot
    STAGE_COMMIT,     // reserves a source port, and adds both keys to the index
    STAGE_DELIVER,    // looks up the next hop, rewrites and forwards
    STAGE_DROP,       // counts and reports a drop
    STAGE_ANSWER,     // sends a reset or an ICMP error back
    STAGE_DNS_QUERY,  // answers from the DNS cache
    STAGE_DNS_REPLY,  // learns the addresses that rules with domain names allow
    STAGE_UPLINK,     // the fast path of the uplinks' other hooks
    STAGE_REROUTE,    // routes a packet that is translated already
    STAGE_FRAGMENT,   // has the stack fragment the node's own datagram
    STAGE_SCTP_CRC,   // patches SCTP's checksum for the ports that it will get
};

BPF_PROG_ARRAY(stages, 20);

// Tail-calls a stage, and returns only if that is missing.
INLINE int go_to(struct __sk_buff *skb, u32 stage)
{
    stages.call(skb, stage);
    // The kernel empties the array if its pin is lost. That must not cut the node itself off.
    struct packet_context *packet = get_packet_context();
    count_drop(DROP_INTERNAL);
    return packet && at_pod(packet) ? TC_ACT_SHOT : PASS;
}

// Drops the packet, with a count and a flow record.
INLINE int drop(struct __sk_buff *skb, struct packet_context *packet, enum drop_reason reason)
{
    packet->drop_reason = reason;
    packet->wants_answer = false;
    return go_to(skb, STAGE_DROP);
}

// Drops the packet, and tells its sender why.
INLINE int refuse(struct __sk_buff *skb, struct packet_context *packet, enum drop_reason reason)
{
    packet->drop_reason = reason;
    packet->wants_answer = true;
    return go_to(skb, STAGE_DROP);
}

// Whether the packet comes from a pod that does not own its source address.
INLINE bool is_spoofed(struct __sk_buff *skb, struct packet_context *packet)
{
    return packet->hook == HOOK_FROM_POD && pod_of(&packet->headers.tuple.source) != skb->ifindex;
}

// Whether another of our hooks has handled the packet. It also takes any tag of ours off.
INLINE bool was_handled(struct __sk_buff *skb)
{
    u32 tag = skb->tc_index;
    if (tag - ALREADY_HANDLED <= STRIPPED_OF_GRE - ALREADY_HANDLED)
        skb->tc_index = 0;
    return tag == ALREADY_HANDLED;
}
