// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// Reads the DNS server's replies to pods that have rules with domain names, before those pods see them.
//
// It follows the answers in their order from the question through CNAMEs, and learns the addresses of a
// chain on which some name matches a pattern. What it cannot read to the end is copied to the agent, whose
// dataplane/policy/names/answers.py goes by the same rules.
#include "dns.h"
#include "learned.h"

// The stage reads some parts and calls itself, within the kernel's limit of 32 tail calls for a packet.
#define PARTS_AT_ONCE 10
#define MOST_READING_CALLS 22
#define MOST_LABELS 20 // with the pointers between them
#define MOST_PIECES 64
#define LONGEST_TTL (7 * 86400)

#define DNS_POINTER 0xc0
#define DNS_KIND_AND_RCODE bpf_htons(0xf80f)
#define DNS_GOOD_REPLY bpf_htons(0x8000)
#define DNS_CLASS_IN bpf_htons(1)
#define DNS_TYPE_A bpf_htons(1)
#define DNS_TYPE_CNAME bpf_htons(5)
#define DNS_TYPE_AAAA bpf_htons(28)

struct dns_header {
    __be16 id;
    __be16 flags;
    __be16 questions;
    __be16 answers;
};

struct dns_record {
    __be16 type;
    __be16 class;
    __be32 ttl;
    __be16 length;
} __attribute__((packed));

BPF_TABLE("array", u32, struct rate_limit, piece_rate_limits, DNS_RATE_LIMITS);

// Whether the replies to this query of a pod's teach it. If so, it prepares STAGE_DNS_REPLY. Every TCP
// connection is followed, since its pod may get rules while it is open.
INLINE bool is_taught_by(struct packet_context *packet, u32 pod, struct tuple *query, bool from_cache)
{
    u32 *table = pattern_tables.lookup(&pod);
    u32 *least_ttl =
        table || query->protocol == IPPROTO_TCP ? name_servers.lookup(&query->destination) : NULL;
    if (!least_ttl)
        return false;
    struct reply_reader *reader = &packet->reader;
    reader->pod = pod;
    reader->least_ttl = *least_ttl;
    reader->chain.table = table ? *table : 0;
    reader->from_cache = from_cache;
    reader->is_tcp = query->protocol == IPPROTO_TCP;
    reader->stream = (struct dns_exchange){.client = query->source, .port = query->source_port};
    reader->calls = 0;
    return true;
}

// Finds the first message in a TCP segment. Bytes from the middle of a message may be anyone's text, so only
// the lengths of all earlier messages can say where one begins.
INLINE void find_in_stream(struct packet_context *packet)
{
    struct reply_reader *reader = &packet->reader;
    const struct headers *headers = &packet->headers;
    if (headers->tcp_flags & TCP_SYN) {
        u32 first = headers->sequence + 1;
        dns_streams.update(&reader->stream, &first);
    }
    u32 *boundary = dns_streams.lookup(&reader->stream);
    u32 ahead = boundary ? *boundary - headers->sequence : ~0U;
    if (ahead < payload_length(headers) && !(headers->tcp_flags & (TCP_SYN | TCP_RST)))
        reader->next_message += ahead;
    else
        reader->part = PART_NONE;
}

INLINE void begin_reading(struct __sk_buff *skb, struct packet_context *packet)
{
    struct reply_reader *reader = &packet->reader;
    const struct headers *headers = &packet->headers;
    reader->packet_end = reader->from_cache ? skb->len : headers->network_offset + headers->length;
    reader->next_message = headers->payload_offset;
    reader->part = headers->fragment == LATER_FRAGMENT ? PART_NONE : PART_HEADER;
    reader->needs_agent = reader->is_tcp | headers->fragment;
    if (READ_ONCE(reader->is_tcp) && READ_ONCE(reader->part) == PART_HEADER)
        find_in_stream(packet);
}

INLINE bool read_bytes(struct __sk_buff *skb, struct reply_reader *reader, u32 offset, void *to, u32 size)
{
    return offset + size <= READ_ONCE(reader->end) && !bpf_skb_load_bytes(skb, offset, to, size);
}

INLINE void end_message(struct reply_reader *reader)
{
    reader->part = READ_ONCE(reader->is_tcp) ? PART_HEADER : PART_NONE;
}

INLINE void give_up_message(struct reply_reader *reader)
{
    reader->needs_agent = true;
    end_message(reader);
}

INLINE void read_header(struct __sk_buff *skb, struct packet_context *packet)
{
    struct reply_reader *reader = &packet->reader;
    reader->start = reader->next_message;
    reader->end = reader->packet_end;
    if (READ_ONCE(reader->is_tcp)) {
        __be16 length;
        if (!read_bytes(skb, reader, reader->start, &length, sizeof(length))) {
            reader->part = PART_NONE;
            return;
        }
        reader->start += sizeof(length);
        reader->next_message = reader->start + bpf_ntohs(length);
        reader->end = least_of(reader->next_message, reader->packet_end);
        u32 boundary = packet->headers.sequence + reader->next_message - packet->headers.payload_offset;
        dns_streams.update(&reader->stream, &boundary);
    }
    struct dns_header header;
    if (!reader->chain.table || !read_bytes(skb, reader, READ_ONCE(reader->start), &header, sizeof(header)) ||
        (header.flags & DNS_KIND_AND_RCODE) != DNS_GOOD_REPLY || header.questions != bpf_htons(1) ||
        !header.answers) {
        end_message(reader);
        return;
    }
    reader->records = bpf_ntohs(header.answers);
    reader->cursor = reader->start + DNS_HEADER_SIZE;
    reader->chain_ttl = LONGEST_TTL;
    __builtin_memset(reader->patterns, 0, sizeof(reader->patterns));
    reader->part = PART_QUESTION;
}

// Copies the labels of the name at the cursor into `flat`, and finds `after_name`.
INLINE bool flatten_name(struct __sk_buff *skb, struct reply_reader *reader)
{
    u8 *flat = (u8 *)&reader->flat[1];
    reader->label = reader->cursor;
    reader->name_length = 0;
    reader->after_name = ~0U;
    LOOP (int labels = 0; labels < MOST_LABELS; labels++) {
        u8 head[2];
        u32 label = READ_ONCE(reader->label);
        if (!read_bytes(skb, reader, label, head, sizeof(head)))
            return false;
        u32 size = head[0], length = READ_ONCE(reader->name_length);
        if (size >= DNS_POINTER || !size) {
            if (READ_ONCE(reader->after_name) == ~0U)
                reader->after_name = label + 1 + (size >> 7);
            if (!size)
                return true;
            reader->label = reader->start + ((size - DNS_POINTER) << 8 | head[1]);
            continue;
        }
        if (size > 63 || length + size >= 8 * NAME_WORDS - 2 ||
            !read_bytes(skb, reader, label + 1, flat + one_to(length + 1, 256) - 1, one_to(size, 64)))
            return false;
        flat[one_to(length + size + 1, 256) - 1] = size;
        reader->name_length = length + size + 1;
        reader->label = label + size + 1;
    }
    return false;
}

// Reads the name at the cursor into `name`, and compares it with the chain's.
INLINE bool read_name(struct __sk_buff *skb, struct reply_reader *reader)
{
    if (!flatten_name(skb, reader))
        return false;
    reader->cursor = reader->after_name;
    reader->differs = false;
    LOOP (u32 index = 0; index < NAME_WORDS; index++) {
        u32 length = READ_ONCE(reader->name_length);
        if (8 * index > length)
            break;
        u64 word = *(u64 *)((u8 *)reader->flat + one_to(length - 8 * index + 1, 256) - 1);
        word = reader->name[index] = lower_case(__builtin_bswap64(word));
        reader->differs |= 1 - is_zero(word ^ reader->chain.name[index]);
    }
    return true;
}

// Makes the name that was read the chain's, and notes the pattern that it matches.
INLINE void follow_name(struct reply_reader *reader)
{
    __builtin_memcpy(reader->chain.name, reader->name, sizeof(reader->name));
    reader->chain.bits = 8 * (sizeof(struct pattern_key) - sizeof(u32));
    u32 *pattern = patterns.lookup((struct pattern_key *)&reader->chain), *known = reader->patterns;
    reader->part = PART_RECORD;
    if (!pattern || !*pattern || *pattern == known[0] || *pattern == known[1])
        return;
    reader->needs_agent |= 1 - is_zero(known[1]);
    known[1] = known[0];
    known[0] = *pattern;
}

INLINE void read_question(struct __sk_buff *skb, struct reply_reader *reader)
{
    struct dns_record asked;
    if (!read_bytes(skb, reader, reader->cursor, &asked, DNS_TYPE_AND_CLASS_SIZE) ||
        asked.class != DNS_CLASS_IN || (asked.type != DNS_TYPE_A && asked.type != DNS_TYPE_AAAA)) {
        end_message(reader);
        return;
    }
    reader->asked_type = asked.type;
    reader->cursor += DNS_TYPE_AND_CLASS_SIZE;
}

INLINE void read_address(struct __sk_buff *skb, struct packet_context *packet, u32 offset, u32 ttl)
{
    struct reply_reader *reader = &packet->reader;
    struct learned_address given = {};
    if (READ_ONCE(reader->asked_type) == DNS_TYPE_A) {
        set_ipv4(&given.address, 0);
        if (!read_bytes(skb, reader, offset, &given.address.words[3], sizeof(u32)))
            return;
    } else if (!read_bytes(skb, reader, offset, &given.address, sizeof(address_t)) ||
               is_ipv4_mapped(&given.address)) {
        return;
    }
    given.expires = packet->now / SECOND + 1 + ttl + reader->least_ttl - least_of(ttl, reader->least_ttl);
    LOOP (u32 index = 0; index < CHAIN_PATTERNS; index++) {
        given.pattern = READ_ONCE(reader->patterns[index]);
        if (given.pattern)
            learn_address(reader->pod, &given);
    }
}

// Reads the rest of a record, after its name.
INLINE void read_record(struct __sk_buff *skb, struct packet_context *packet)
{
    struct reply_reader *reader = &packet->reader;
    struct dns_record record;
    if (!read_bytes(skb, reader, reader->cursor, &record, sizeof(record))) {
        give_up_message(reader);
        return;
    }
    u32 data = reader->cursor + sizeof(record), ttl = least_of(bpf_ntohl(record.ttl), reader->chain_ttl);
    reader->cursor = data + bpf_ntohs(record.length);
    if (!--reader->records)
        end_message(reader);
    if (record.class != DNS_CLASS_IN || (record.type != DNS_TYPE_CNAME && record.type != reader->asked_type))
        return;
    if (READ_ONCE(reader->differs)) {
        reader->needs_agent = true; // a later CNAME may lead to it
    } else if (record.type != DNS_TYPE_CNAME) {
        if (record.length == bpf_htons(record.type == DNS_TYPE_A ? sizeof(u32) : sizeof(address_t)))
            read_address(skb, packet, data, ttl);
    } else if (READ_ONCE(reader->records)) {
        reader->chain_ttl = ttl;
        reader->next_record = reader->cursor;
        reader->cursor = data;
        reader->part = PART_TARGET;
    }
}

INLINE void read_part(struct __sk_buff *skb, struct packet_context *packet)
{
    struct reply_reader *reader = &packet->reader;
    if (READ_ONCE(reader->part) == PART_HEADER) {
        read_header(skb, packet);
    } else if (!read_name(skb, reader)) {
        give_up_message(reader);
    } else if (READ_ONCE(reader->part) == PART_RECORD) {
        read_record(skb, packet);
    } else {
        bool is_question = READ_ONCE(reader->part) == PART_QUESTION;
        follow_name(reader);
        if (is_question)
            read_question(skb, reader);
        else
            reader->cursor = reader->next_record;
    }
}

// Reads on. Returns false if the stage must call itself for the rest.
INLINE bool read_some_parts(struct __sk_buff *skb, struct packet_context *packet)
{
    struct reply_reader *reader = &packet->reader;
    LOOP (int parts = 0; parts < PARTS_AT_ONCE; parts++) {
        if (READ_ONCE(reader->part) == PART_NONE)
            return true;
        read_part(skb, packet);
    }
    if (++reader->calls < MOST_READING_CALLS)
        return false;
    reader->needs_agent = true;
    return true;
}

// Copies the packet's part of a datagram or of a stream to the agent.
INLINE void copy_pieces(struct __sk_buff *skb, struct packet_context *packet)
{
    struct reply_reader *reader = &packet->reader;
    const struct headers *headers = &packet->headers;
    bool is_syn = headers->tcp_flags & TCP_SYN, is_whole = headers->fragment == NOT_A_FRAGMENT;
    u32 place = reader->pod % DNS_RATE_LIMITS;
    struct rate_limit *rate_limit = piece_rate_limits.lookup(&place);
    if (!rate_limit || (reader->is_tcp && (!is_whole || !(is_syn | payload_length(headers)))))
        return;
    reader->start = reader->cursor = reader->is_tcp ? headers->payload_offset : headers->transport_offset;
    reader->position = reader->is_tcp ? headers->sequence : is_whole ? 0 : headers->fragment_offset;
    reader->datagram = is_whole ? bpf_get_prandom_u32() : headers->fragment_id;
    LOOP (int pieces = 0; pieces < MOST_PIECES; pieces++) {
        struct dns_piece *piece = NULL;
        if (is_within_rate(rate_limit, DNS_REPLIES_PER_SECOND, packet->now))
            piece = dns_pieces.ringbuf_reserve(sizeof(*piece));
        if (!piece)
            return;
        u32 offset = READ_ONCE(reader->cursor);
        piece->received = packet->now;
        piece->ifindex = reader->pod;
        piece->datagram = reader->datagram;
        piece->position = reader->position + offset - reader->start;
        piece->length = least_of(reader->packet_end - offset, sizeof(piece->data));
        piece->client_port = bpf_ntohs(reader->stream.port);
        piece->protocol = headers->tuple.protocol;
        piece->is_syn = headers->tcp_flags & TCP_SYN;
        if (bpf_skb_load_bytes(skb, offset, piece->data, one_to(piece->length, sizeof(piece->data))))
            piece->length = 0;
        dns_pieces.ringbuf_submit(piece, 0);
        reader->cursor = offset + sizeof(piece->data);
        if (READ_ONCE(reader->cursor) >= reader->packet_end)
            return;
    }
}
