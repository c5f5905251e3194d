// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// What the maps hold. dataplane/layout.py reads this file, so keep to plain fields and write
// all padding out. New maps may be added, and padding may become a field for which zero means "as
// before". Any other change to what a pinned map holds needs a new version. The flow table has one of its
// own, since its entries are migrated while the other maps would start afresh.

#define LAYOUT_VERSION 1
#define FLOW_LAYOUT_VERSION 2

// In skb->priority, it tells our netfilter rule that the packet is to take the detour.
#define DETOUR_PRIORITY 3651600603

// IPv4 is held as ::ffff:a.b.c.d.
typedef struct {
    u32 words[4];
} address_t;

typedef struct {
    u8 bytes[6];
} mac_t;

// Why a packet is dropped. The numbers index a pinned map, so add new reasons at the end.
enum drop_reason {
    DROP_MALFORMED,
    DROP_UNSUPPORTED_PROTOCOL,
    DROP_SPOOFED_SOURCE,
    DROP_NO_ENDPOINT,
    DROP_NO_LOCAL_ENDPOINT,
    DROP_SOURCE_RANGE,
    DROP_NO_FLOW,
    DROP_ORPHAN_FRAGMENT,
    DROP_FLOW_TABLE_FULL,
    DROP_PORTS_EXHAUSTED,
    DROP_NO_ROUTE,
    DROP_NO_SOURCE_ADDRESS,
    DROP_TTL_EXCEEDED,
    DROP_TOO_BIG,
    DROP_TUNNEL_STRANGER,
    DROP_POLICY_DENIED,
    DROP_INTERNAL,
    DROP_UNENCRYPTED,
};

// Where a packet comes into the datapath. One that passes the node's stack comes in twice, and
// belongs to a separate flow each time.
enum origin {
    ORIGIN_POD,
    ORIGIN_NETWORK,
    ORIGIN_STACK,
};

// For ICMP echo the identifier is the requester's port, and the other port is 0.
struct tuple {
    address_t source;
    address_t destination;
    __be16 source_port;
    __be16 destination_port;
    u8 protocol;
    u8 origin; // enum origin
    u8 ipv6;
    u8 pad;
};

enum hop_kind {
    HOP_CONTINUE, // the way it was going: into the stack, or on out of it
    HOP_POD,
    HOP_NETWORK,
    HOP_REINJECT, // into the stack, as if received on `ifindex`
};

// Where a direction's packets are sent.
struct hop {
    u32 ifindex;
    mac_t destination_mac;
    mac_t source_mac;
    u16 mtu;   // 0 for no limit
    u8 kind;   // enum hop_kind
    u8 shaped; // the pod's qdisc must see the packet
};

// One direction of a flow. Its packets leave as the reverse of the other side's key. `valid_epoch` opens the
// fast path for one epoch.
struct side {
    struct tuple key;
    u64 packets;
    u64 bytes;
    u64 accounted_bytes; // how much of these two is in `traffic` already
    u32 accounted_packets;
    struct hop hop;
    u32 valid_epoch; // the epoch in which the hop and the flow were last found valid
    u32 pod;         // the ifindex of the local pod that owns key.source, or 0
    u32 next_sequence;
    u32 acknowledged;
    u32 highest_sequence; // the end of all that it has sent, or 0
    u32 retransmits;
    u8 sent_fin;
    u8 acknowledged_fin;
    u8 sent_reset;
    u8 detoured;     // of the client's side: its last packet came by the detour
    u8 unanswered;   // what it has sent since the other side's last packet, as tcp.h counts it
    u8 audited;      // the policy of this side's pod denies the flow, and that has been reported
    u8 closed_first; // its FIN did not answer the other side's, so it ends in TIME_WAIT
    u8 pad;
};

enum slot_state {
    SLOT_FREE,
    SLOT_BUSY, // one CPU is filling or emptying it
    SLOT_LIVE,
    SLOT_ENDED, // out of the index, but not yet reported
};

// Where a flow's client is. Over the whole cluster, a connection has one flow whose client is local or
// outside.
enum client {
    CLIENT_UNREPORTED, // the node's own connection, or the second flow of one that passes the stack
    CLIENT_LOCAL,
    CLIENT_CLUSTER,
    CLIENT_OUTSIDE,
};

enum end_reason {
    END_OPEN,
    END_CLOSED,
    END_RESET,
    END_TIMEOUT,
    END_EVICTED,
    END_POD_REMOVED,
    END_BACKEND_CHANGED,
    END_ADDRESS_CHANGED,
};

// A flow's standing with network policy: whether policy applies to it.
enum standing {
    STANDING_JUDGED,
    STANDING_EXEMPT,  // no pod of this node is at either end, or the client is a socket of the node's
    STANDING_AUDITED, // only in an earlier release's flows, and treated as STANDING_JUDGED
};

// A slot of the flow table.
struct flow {
    struct bpf_spin_lock lock; // guards state and serial
    u32 serial;                // counts the flows that the slot has held
    u64 started;
    u64 last_seen;
    u32 backend_hash;
    u8 state; // enum slot_state
    u8 translated;
    u8 to_service;
    u8 confirmed;               // a real conversation, which no new flow may evict
    u32 handshake_microseconds; // 0 until a TCP handshake is complete
    u32 masquerade_ifindex;     // where the stack's side of this connection was masqueraded, or 0
    __be16 masquerade_port;
    u8 client;     // enum client
    u8 end_reason; // enum end_reason
    u8 saw_syn;
    u8 accounted;
    u8 masqueraded; // the client appears under an address of the node's
    u8 standing;    // enum standing
    // Like `accounted`, these say what is in the sums already.
    u32 accounted_retransmits;
    u8 accounted_handshake;
    u8 accounted_unanswered;
    u16 pad;
    u32 pattern;          // of `domainNames`, under which the server's address was learned, or 0
    u32 allowing_rule;    // see `struct plan`
    struct side sides[2]; // the client's, then the server's
};

// JSON that names the fields of a flow, by which another release migrates flows out of this table. That needs
// `tuple` and `flow_reference` to stay as they are, and the enums of a flow only to grow at the end.
struct flow_layout {
    char text[8192];
};

// Leads to a slot and one of its directions. `serial` shows whether the slot still holds the same flow.
struct flow_reference {
    u32 slot;
    u16 serial;
    u16 side;
};

#define FLOW_SHARES 32768
#define LEAST_EXTRA_SPREAD 1024

// The use of the extra slots, which lie beyond the flow table's array.
struct extra_usage {
    u32 flows;
    u32 pad;
    u64 refusals; // of new flows whose client was past its share
    address_t refused_client;
};

struct fragment_key {
    address_t source;
    address_t destination;
    __be32 id;
    u8 protocol;
    u8 origin; // enum origin
    u16 pad;
};

struct fragment_ports {
    u64 expires;
    __be16 source_port;
    __be16 destination_port;
    u8 protocol;
    u8 pad[3];
};

struct frontend_key {
    address_t address;
    __be16 port;
    u8 protocol;
    u8 pad;
};

// A run of the `backends` array, in the order of their hashes.
struct run {
    u32 first;
    u32 count;
};

// One address and port of a Service.
struct frontend {
    struct run insiders; // for this node and its pods
    struct run outsiders;
    u32 affinity_id;
    u32 affinity_seconds; // 0 without affinity
    u8 has_outsider_run;  // else the two runs are the same
    u8 drops_when_empty;
    u8 has_source_ranges;
    u8 pad;
};

// Clients that a frontend admits. `length` counts the prefix's bits from `frontend` on, as an LPM trie wants.
struct source_range {
    u32 length;
    struct frontend_key frontend;
    address_t address;
};

struct affinity_key {
    address_t client;
    u32 id;
};

// The backend that session affinity has tied a client to.
struct affinity {
    u64 last_used;
    u64 expires;
    address_t address;
    u32 hash;
    u32 client_pod; // so that an address's next owner starts afresh
    __be16 port;
    u16 pad[3];
};

struct backend {
    address_t address;
    u32 hash;
    __be16 port;
    u16 pad;
};

struct pod {
    u32 ifindex;
    mac_t pod_mac;
    mac_t host_mac;
    u16 shaped_mtu; // 0 unless the pod is shaped
    u16 pad;
};

// A hooked link of the node's. Arrays of two are indexed by family: IPv4, IPv6. The detour's link has its
// addresses in `sources`.
struct link {
    address_t sources[2];
    mac_t mac;
    u16 mtu;
};

// Destinations for which the node's routes choose another source than the link's usual one. `length`
// counts from `ifindex` on.
struct route_key {
    u32 length;
    u32 ifindex;
    u32 ipv6;
    address_t address;
};

// A network, as the key of a trie. `length` counts from `ipv6` on. That field keeps ::/0 from covering IPv4.
struct prefix {
    u32 length;
    u32 ipv6;
    address_t address;
};

// Where an address is, as seen from this node.
enum place {
    PLACE_OUTSIDE,
    PLACE_THIS_NODE,
    PLACE_LOCAL_PODS,
    PLACE_PEER_NODE,
    PLACE_PEER_PODS,
};

struct network {
    u8 place; // enum place
};

struct settings {
    address_t gateways[2];
    address_t tunnel_address;
    u64 tcp_idle_timeout;
    u32 generation; // the agent raises it to have every flow revalidated
    u32 tunnel_ifindex;
    __be16 tunnel_port; // 0 without a tunnel
    u8 audits;          // what policy denies goes on
    u8 knows_policy;    // an agent has written it, even if there is none
    u32 policy_version; // 0 while no pod has rules
    u8 stack_judges;    // nftables applies policy to the flows that pass the stack
    u8 detours[2];      // by family: Service traffic from the network passes the node's rules first
    u8 bridges_filter;  // the node has netfilter tables of the bridge family
    u32 detour_ifindex;
};

// All zero without encryption.
struct encryption {
    u32 ifindex; // of the WireGuard link
    __be16 port;
    u8 is_required;
    u8 pad;
    address_t addresses[2]; // the Node's, by family
};

// Policy is four lookups: a pod's ruleset, the class of the other end's address, the port table that the
// ruleset has for that class, and the verdict on the port. Every key holds a policy version.
// An agent writes a new version beside the one that it finds, and then switches to it.
enum direction {
    DIRECTION_EGRESS,
    DIRECTION_INGRESS,
};

struct subject_key {
    u32 ifindex;
    u32 version;
};

// In a key's `ifindex`, it leads to the pod's rules as they would be with the policies under audit.
#define AUDITED_SUBJECT 2147483648

// A local pod that policy applies to.
struct subject {
    u32 rulesets[2]; // by direction; 0 allows everything
    u8 skips_dns_cache;
    u8 has_audits;
    u8 pad[2];
};

// Leads from an address to its class. `length` counts from `version` on. An address that is not found is of
// class 0.
struct class_key {
    u32 length;
    u32 version;
    u32 ipv6;
    address_t address;
};

// In a key's `ruleset`, it makes `address_class` a pattern of `domainNames`. The value is then another
// ruleset, which says whether a rule allows an address that was learned under that pattern.
#define BY_PATTERN 2147483648

// Leads from a ruleset and a class to a port table. `bits` counts from `version` on. An entry that ends
// before the last fields serves all their other values.
struct table_key {
    u32 bits;
    u32 version;
    u32 ruleset;
    u32 address_class;
};

// Leads from a port table, a protocol and a port to the verdict.
struct port_key {
    u32 bits;
    u32 version;
    u32 port_table;
    __be16 protocol;
    __be16 port;
};

enum ruling {
    RULING_ALLOW,
    RULING_DENY,
    RULING_AUDIT, // never in the map
};

struct policy_verdict {
    u32 rule;   // 0 if none decides
    u32 denies; // a ruling
};

// Leads from a name to the narrowest of a pod's patterns that matches it. The name is in lower case, and is
// read from its end: each label is its length and then its letters, last one first. A zero ends it.
struct pattern_key {
    u32 bits;
    u32 table; // the same for pods that have the same patterns
    char name[248];
};

// The addresses that a pod has learned are spread over buckets of its own, so it can push out only its own.
#define LEARNED_BUCKETS 512
#define LEARNED_WAYS 16

struct learned_key {
    u32 ifindex;
    u32 bucket;
};

struct learned_address {
    address_t address;
    u32 pattern;
    u32 expires; // in seconds of the monotonic clock
};

struct learned_bucket {
    struct bpf_spin_lock lock;
    struct learned_address ways[16];
};

// The "packet" that `teach` runs on.
struct teach_request {
    u32 pad[4];
    u32 ifindex;
    struct learned_address learned;
};

// A part of a DNS reply that the agent is to read. Over TCP, `position` is its sequence number. Over UDP it
// counts from the UDP header, and `datagram` tells one reply's parts from another's.
struct dns_piece {
    u64 received;
    u32 ifindex;
    u32 datagram;
    u32 position;
    u16 length;
    u16 client_port;
    u8 protocol;
    u8 is_syn;
    u8 pad[6];
    char data[1024];
};

enum outcome {
    OUTCOME_FORWARDED,
    OUTCOME_DROPPED,
    OUTCOME_REJECTED,
    OUTCOME_AUDITED, // policy denies it, but only audits
};

// The bits of a record's `flags`.
#define RECORD_REFUSED 1 // the server answered the SYN with a reset
#define RECORD_COUNTS_RETRANSMITS 2

// A connection, as the flow log gets it. Times are of the monotonic clock, and ports are in host order.
// Addresses that do not apply are zero.
struct flow_record {
    u64 started;
    u64 ended;
    u64 sent_packets;
    u64 sent_bytes;
    u64 received_packets;
    u64 received_bytes;
    address_t source;
    address_t destination;
    address_t backend;
    address_t translated_source;
    u16 source_port;
    u16 destination_port;
    u16 backend_port;
    u16 translated_source_port;
    u8 protocol;
    u8 client;      // enum client
    u8 outcome;     // enum outcome
    u8 end_reason;  // enum end_reason
    u8 drop_reason; // enum drop_reason
    u8 flags;
    u16 retransmits; // it stops at its largest value
    u32 handshake_microseconds;
    u32 rule; // the id of the rule that denies it, a flow's `allowing_rule`, or 0
};

// Who talked to whom, and with what outcome: a record's fields without the client's port. An address of zero
// stands for those that a full map had no room for.
struct edge_key {
    address_t source;
    address_t destination;
    address_t backend;
    u16 destination_port;
    u16 backend_port;
    u8 protocol;
    u8 client;      // enum client
    u8 outcome;     // enum outcome
    u8 drop_reason; // enum drop_reason
    u32 rule;
    u8 masqueraded;
    u8 generation; // the agent takes one generation's entries while the programs write the other's
    u16 pad;
};

// `unanswered` counts a connection once it has waited for a second, and takes that back if an answer comes.
// `ended_unanswered` waits for the connection's end.
struct edge_sums {
    u64 connections;
    u64 bytes;
    s64 unanswered;
    u64 ended_unanswered;
    u64 refused;
    u64 retransmits;
    u64 handshakes;
    u64 handshake_microseconds;
    u64 last_answered; // `last_seen` of the connections that got a reply
    u64 last_started;
    u64 last_seen;
};

// What traffic is summed by. Outside Services, `frontend` holds only the protocol.
struct traffic_key {
    struct frontend_key frontend;
    u8 client; // enum client
    u8 pad[3];
};

// Arrays of two are indexed by side: sent by the client, then by the server.
struct traffic {
    u64 flows;
    u64 packets[2];
    u64 bytes[2];
};

enum timing {
    TIMING_DURATION,
    TIMING_HANDSHAKE,
    TIMING_DNS,
};

// Bucket n counts the values of n bits, so those below 2 to the n microseconds.
struct histogram {
    u64 buckets[64];
    u64 microseconds;
};

enum loss {
    LOSS_BUFFER_FULL,
    LOSS_RATE_LIMIT,
};

#define DNS_TIMED_RECORDS 32

// The values of `dns_servers`: who is served a cached answer.
#define DNS_SCOPE_NODE 1
#define DNS_SCOPE_POD 2

// A query as it was sent, but for its ID and its name's letter case. So whatever could change the
// server's answer is part of the key, and the datapath need not understand any of it.
struct dns_query {
    address_t server;
    char name[128];
    char header[10];  // the flags and counts
    char trailer[15]; // the type and class, and an EDNS record without options
    u8 name_length;
    u8 pad[2];
    u32 pod; // the asker's ifindex, which its address's next owner will not have; 0 if pods share
};

// A cached reply. Offsets count from the start of `records`, which follow the question.
struct dns_answer {
    u64 learned;
    u64 expires;
    u32 name_id; // for `dns_hits`; 0 if the answer holds no address
    u16 length;
    u16 first_address;
    u16 ttl_offsets[32];
    u8 ttl_count;
    u8 address_count;
    u8 address_size;
    u8 address_stride;
    char header[10];
    u16 pad;
    char records[512];
};

struct dns_exchange {
    address_t client;
    __be16 port;
    __be16 id;
};

// A query that missed the cache, and awaits its reply.
struct dns_question {
    u64 asked;
    u64 expires;
    struct dns_query query;
};

// A reply, as it is copied to the agent. The question's name is empty unless the reply's ID is that of a
// query which may be learned.
struct dns_reply {
    u64 received;
    address_t client;
    u32 length;
    u32 pad;
    struct dns_question question;
    char message[1024];
};

struct dns_hit_key {
    address_t client;
    u32 name_id;
};

struct dns_hit {
    u64 first;
    u64 last;
    u64 expires;
};

enum dns_result {
    DNS_HIT,
    DNS_MISS,
};

#define SWEEP_BATCH 8

// The "packet" that `sweep` runs on. It advances `next_slot`, so one system call can repeat it over
// the whole table.
struct sweep_request {
    u32 pad[4]; // where the kernel expects an Ethernet header
    u32 next_slot;
    u32 live;
};

enum verdict {
    VERDICT_TRACK,
    VERDICT_IGNORE, // none of our business
    VERDICT_DROP,
    VERDICT_REFUSE,
};

// What is to become of a new flow. `place` is that of the translated destination.
struct plan {
    struct tuple translated; // its origin is where replies will come from
    struct hop hop;
    struct hop reply_hop;
    u32 client_pod;
    u32 server_pod;
    u32 backend_hash;
    u32 affinity_id;
    u32 affinity_seconds;
    u32 pattern;       // under which the server's address was learned, if policy needs that
    u32 allowing_rule; // the id of the enforced rule that allows the pattern, XOR the pattern
    struct policy_verdict policy_verdicts[2]; // by direction
    u8 verdict;                               // enum verdict
    u8 reason;                                // enum drop_reason
    u8 place;                                 // enum place
    u8 client;                                // enum client
    u8 to_service;
    u8 new_source;   // the source address is replaced
    u8 shares_ports; // the source address is one that the node's sockets use too
    u8 masqueraded;
    u8 standing;             // enum standing
    u8 audited[2];           // by direction
    u8 may_predate_frontend; // it is from the middle of a connection, and is left untranslated
};

enum hook {
    HOOK_FROM_POD,
    HOOK_TO_POD,
    HOOK_FROM_UPLINK,
    HOOK_TO_UPLINK,
    HOOK_TO_LOOPBACK,
};

// The "packet" that `trace` runs on. The programs fill in the plan.
struct trace_request {
    u32 pad[4];
    struct tuple tuple;
    address_t backend; // unless it is zero, it replaces the backend that the programs choose
    __be16 backend_port;
    u8 hook;        // enum hook
    u8 from_socket; // one of the node's own sent it
    u32 pattern;    // the destination counts as learned under it
    struct plan plan;
};

// The "packet" that `describe_slot` runs on.
struct describe_request {
    u32 pad[3];
    u32 slot;
    struct flow_record record;
};
