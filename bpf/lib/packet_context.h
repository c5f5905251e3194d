// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// The packet context: all that is known of the packet being processed.
//
// It lives in a per-CPU map: that survives tail calls, spares the 512-byte stack, and keeps the verifier from
// following every value down every path. Nothing clears it between packets.
#include "maps.h"
#include "parse.h"

#define MAX_QUOTE 256

// Counts the events of the current second.
struct rate_limit {
    u32 second;
    u32 used;
};

// The state of a search for a slot in the flow table. See slots.h.
struct search {
    struct flow_reference victim; // the best slot so far
    u64 victim_last_seen;
    u32 share; // the client's index in `flow_shares`
    u32 first; // these two are the slots to try after the array
    u32 count;
    u8 is_within_share;
    u8 holds_most;                                // of the extra slots in use
    u8 is_full;                                   // no extra slot is free
    u8 is_crowded;                                // hardly any is, and others hold most
    u8 victim_state;                              // before it was marked busy
    u8 failures;                                  // searches for this packet that found no slot
    u32 blank[sizeof(struct flow) / sizeof(u32)]; // a free slot; a per-CPU map may not hold its lock
};

// The best backend so far, while `pick_consistently` scores a run.
struct rendezvous {
    struct run run;
    u64 best_score;
    u32 best_backend;
};

// The state of the patching of an SCTP checksum. See sctp.h.
struct crc_patch {
    u32 wanted_change; // these two are of both ports, as an exclusive or
    u32 patched_change;
    u32 chunks_end;
};

#define NAME_WORDS 32    // of eight bytes, which hold the longest name
#define CHAIN_PATTERNS 2 // the most that the names of one chain of CNAMEs may match

enum reply_part {
    PART_HEADER,
    PART_QUESTION,
    PART_RECORD,
    PART_TARGET, // of a CNAME
    PART_NONE,
};

// The state of the reading of a DNS reply. See dns_reply.h. Offsets are of the packet.
struct reply_reader {
    u32 pod;
    u32 least_ttl;
    struct dns_exchange stream; // over TCP
    u32 cursor;
    u32 start; // these two are of the message, or of as much of it as the packet has
    u32 end;
    u32 next_message;
    u32 next_record; // while a CNAME's target is read
    u32 position;    // these two are for `copy_pieces`
    u32 datagram;
    u32 packet_end;
    u32 label; // these two are for `read_name`
    u32 name_length;
    u32 after_name;
    u32 records;   // that are left
    u32 chain_ttl; // the least of the CNAMEs so far
    u32 patterns[CHAIN_PATTERNS];
    __be16 asked_type;
    u8 part; // enum reply_part
    u8 calls;
    u8 is_tcp;
    u8 from_cache;
    u8 needs_agent;
    u8 differs;                   // the last name that was read is not the chain's
    u64 flat[1 + NAME_WORDS + 9]; // zeros, the last name with each length after its label, and spare room
    u64 name[NAME_WORDS];         // that name as in `struct pattern_key`
    struct {
        u32 bits;
        u32 table;
        u64 name[NAME_WORDS];
    } chain; // the name that the question has led to, as a `struct pattern_key`
};

// The order matters a little: LLVM joins the stores to neighbouring fields that are aligned.
struct packet_context {
    // The hook sets these for every packet.
    struct headers headers;
    struct flow_reference flow; // the packet's flow, and its direction in it
    u64 now;
    u64 tick;   // at which `now` was read
    u32 epoch;  // see `read_clock`
    u8 hook;    // enum hook
    u8 bridged; // it came in through a bridge, so netfilter may have seen it before this hook

    // From `decide`. For a known flow, `prepare_policy_for_flow` fills in the part that policy reads.
    struct plan plan __attribute__((aligned(8)));
    struct rendezvous rendezvous;

    // For STAGE_POLICY.
    struct tuple dialled; // the client's tuple, without its origin
    u8 revalidating;      // the flow exists already
    u32 opened;           // in seconds; an address must have been valid then
    u32 peer_class;
    u32 patterns[1 + LEARNED_WAYS]; // the flow's own, and those under which the server's address is learned
    struct policy_verdict found;

    // For the stages that open a flow.
    struct search search;
    struct flow_reference key_holder; // the flow that has a key which this one wanted
    struct flow_reference pod_side;   // a masqueraded connection's flow on the pod's side of the stack
    u8 keeps_port;                    // the client's source port is tried first
    u8 port_attempts;

    // From `look_up_route`.
    struct bpf_fib_lookup route;
    u8 route_lacks_mac;

    // For STAGE_DROP and STAGE_ANSWER.
    u16 exceeded_mtu; // for DROP_TOO_BIG
    u8 drop_reason;   // enum drop_reason
    u8 wants_answer;  // the sender gets a reset or an ICMP error

    // For STAGE_ICMP_ERROR.
    struct headers quoted;   // of the packet that the error quotes
    struct tuple quoted_key; // of the flow that the error is about

    struct tuple detoured_request;      // what a reply answers, as conntrack knows it on the detour
    struct dns_question question;       // for STAGE_DNS_QUERY
    u32 checksum_buffer[MAX_QUOTE / 4]; // for `sum_bytes`
    u32 previous_slot;                  // for STAGE_MIGRATE
    struct crc_patch sctp;              // for STAGE_SCTP_CRC

    struct reply_reader reader; // for STAGE_DNS_REPLY

    // These belong to the CPU, and outlast the packet.
    struct rate_limit icmp_errors;
    struct rate_limit drop_records;
};

BPF_TABLE("percpu_array", u32, struct packet_context, packet_contexts, 2);

INLINE struct packet_context *get_packet_context(void)
{
    u32 only = 0;
    return packet_contexts.lookup(&only);
}

// The context for `migrate_next`, which the agent runs itself. A real packet may interrupt that at any
// moment, so the two cannot share a context.
INLINE struct packet_context *get_offline_context(void)
{
    u32 second = 1;
    return packet_contexts.lookup(&second);
}

// Counts an event, and says whether the limit allows it.
INLINE bool is_within_rate(struct rate_limit *rate_limit, u32 per_second, u64 now)
{
    u32 second = now >> 30;
    if (rate_limit->second != second)
        *rate_limit = (struct rate_limit){.second = second};
    return rate_limit->used++ < per_second;
}

INLINE enum origin origin_at(enum hook hook)
{
    return hook == HOOK_FROM_POD ? ORIGIN_POD : hook == HOOK_FROM_UPLINK ? ORIGIN_NETWORK : ORIGIN_STACK;
}

INLINE bool is_reply(const struct packet_context *packet)
{
    return packet->flow.side != ORIGINAL;
}

INLINE bool at_pod(const struct packet_context *packet)
{
    return packet->hook == HOOK_FROM_POD || packet->hook == HOOK_TO_POD;
}

// Sets the time and the epoch. Flows are revalidated when the epoch moves, which it does about once a second,
// and whenever the agent changes something that they rely on.
INLINE void read_clock(struct packet_context *packet, const struct settings *settings)
{
    // The coarse clock moves once a tick. Reading it is a call, and reading the tick is not.
    u64 tick = bpf_jiffies64();
    if (tick != packet->tick) {
        packet->tick = tick;
        packet->now = bpf_ktime_get_coarse_ns();
    }
    packet->epoch = (packet->now >> 30) + settings->generation;
}
