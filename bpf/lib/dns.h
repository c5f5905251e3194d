// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// The DNS cache. Misses travel to the server as usual, and their replies are copied to the agent,
// which writes the answers that later queries get.
#include "answer.h"
#include "report.h"

#define DNS_ID_SIZE 2
#define DNS_HEADER_SIZE 12
#define DNS_TYPE_AND_CLASS_SIZE 4
#define DNS_BARE_EDNS_SIZE 11
#define DNS_QUESTION_TIMEOUT (10 * SECOND)
#define DNS_HIT_MEMORY (86400 * SECOND) // connections, which are named after they end, can last long
#define DNS_RATE_LIMITS 1024

BPF_TABLE("array", u32, struct rate_limit, dns_rate_limits, DNS_RATE_LIMITS);

INLINE void count_dns(u32 result)
{
    u64 *count = dns_results.lookup(&result);
    if (count)
        ++*count;
}

// Lowers eight letters at once. A label's length byte is below 'A', and so is unchanged.
INLINE u64 lower_case(u64 bytes)
{
    const u64 each = 0x0101010101010101ULL;
    u64 ascii = bytes & each * 0x7f;
    u64 upper = (ascii + each * (0x80 - 'A')) & ~(ascii + each * (0x7f - 'Z')) & ~bytes & each * 0x80;
    return bytes | upper >> 2;
}

// Reads a query into the cache's key, or returns false if its form is not cached. The name's length is
// inferred from the message's. If that is wrong, the key is one that the agent never writes, and so misses.
INLINE bool read_dns_query(struct __sk_buff *skb, const struct headers *headers, struct dns_query *query)
{
    u32 start = headers->payload_offset, length = payload_length(headers);
    struct udp_header *udp = header_at(skb, headers->transport_offset, struct udp_header);
    if (!udp || bpf_ntohs(udp->length) != sizeof(*udp) + length || skb->gso_size ||
        !has_plain_header(headers))
        return false;

    if (bpf_skb_load_bytes(skb, start + DNS_ID_SIZE, query->header, sizeof(query->header)))
        return false;
    bool edns = query->header[sizeof(query->header) - 1];
    u32 name_length = length - DNS_HEADER_SIZE - DNS_TYPE_AND_CLASS_SIZE - (edns ? DNS_BARE_EDNS_SIZE : 0);
    if (name_length - 1 >= sizeof(query->name))
        return false;
    query->name_length = name_length;
    start += DNS_HEADER_SIZE;
    if (bpf_skb_load_bytes(skb, start, query->name, one_to(name_length, sizeof(query->name))) ||
        bpf_skb_load_bytes(skb, start + name_length, query->trailer,
                           edns ? sizeof(query->trailer) : DNS_TYPE_AND_CLASS_SIZE))
        return false;
    u64 *words = (u64 *)query->name;
    LOOP (u32 index = 0; index < sizeof(query->name) / sizeof(*words); index++) {
        if (index * sizeof(*words) >= READ_ONCE(query->name_length))
            break;
        words[index] = lower_case(words[index]);
    }
    return true;
}

INLINE bool identify_exchange(struct __sk_buff *skb, const struct packet_context *packet,
                              const struct tuple *query, struct dns_exchange *exchange)
{
    *exchange = (struct dns_exchange){.client = query->source, .port = query->source_port};
    return bpf_skb_load_bytes(skb, packet->headers.payload_offset, &exchange->id, DNS_ID_SIZE) == 0;
}

// Finds the cached answer to the packet's query. On a miss it stores the question, since only the reply to
// one that was really sent may be learned.
INLINE struct dns_answer *look_up_dns(struct __sk_buff *skb, struct packet_context *packet)
{
    struct dns_question *question = &packet->question;
    u8 *scope = dns_servers.lookup(&packet->headers.tuple.destination);
    if (!scope)
        return NULL;
    __builtin_memset(&question->query, 0, sizeof(question->query));
    question->query.server = packet->headers.tuple.destination;
    question->query.pod = *scope == DNS_SCOPE_NODE ? 0 : skb->ifindex;
    bool usual = read_dns_query(skb, &packet->headers, &question->query);
    struct dns_answer *answer = usual ? dns_answers.lookup(&question->query) : NULL;
    question->asked = bpf_ktime_get_ns();
    if (answer && question->asked < answer->expires) {
        count_dns(DNS_HIT);
        return answer;
    }
    count_dns(DNS_MISS);
    struct dns_exchange exchange;
    if (!identify_exchange(skb, packet, &packet->headers.tuple, &exchange))
        return NULL;
    if (!usual)
        question->query.name_length = 0;
    question->expires = question->asked + DNS_QUESTION_TIMEOUT;
    // A second question under the same ID makes the reply ambiguous, so neither may be learned.
    struct dns_question *earlier = dns_questions.lookup(&exchange);
    if (earlier && question->asked < earlier->expires)
        earlier->query.name_length = 0;
    else
        dns_questions.update(&exchange, question);
    return NULL;
}

INLINE void count_ttls_down(struct __sk_buff *skb, const struct dns_answer *answer, u32 records, u64 now)
{
    u32 elapsed = (now - answer->learned) / SECOND;
    LOOP (u32 index = 0; elapsed && index < DNS_TIMED_RECORDS && index < READ_ONCE(answer->ttl_count);
          index++) {
        u32 offset = records + answer->ttl_offsets[index];
        __be32 ttl;
        if (bpf_skb_load_bytes(skb, offset, &ttl, sizeof(ttl)))
            return;
        ttl = bpf_htonl(bpf_ntohl(ttl) - elapsed);
        bpf_skb_store_bytes(skb, offset, &ttl, sizeof(ttl), 0);
    }
}

// Swaps a random address into the first place, since most clients take the first.
INLINE void shuffle_addresses(struct __sk_buff *skb, const struct dns_answer *answer, u32 records)
{
    if (answer->address_count < 2)
        return;
    u32 first = records + answer->first_address;
    u32 other = first + bpf_get_prandom_u32() % answer->address_count * answer->address_stride;
    address_t one = {}, another = {};
    if (bpf_skb_load_bytes(skb, first, &one, one_to(answer->address_size, sizeof(one))) ||
        bpf_skb_load_bytes(skb, other, &another, one_to(answer->address_size, sizeof(one))))
        return;
    bpf_skb_store_bytes(skb, first, &another, one_to(answer->address_size, sizeof(one)), 0);
    bpf_skb_store_bytes(skb, other, &one, one_to(answer->address_size, sizeof(one)), 0);
}

// Records that this client has looked the name up, so that its flows can be given the name.
INLINE void note_dns_hit(const struct packet_context *packet, u32 name_id)
{
    struct dns_hit_key key = {.client = packet->headers.tuple.source, .name_id = name_id};
    u64 now = packet->question.asked;
    struct dns_hit *hit = dns_hits.lookup(&key);
    struct dns_hit latest = {.first = hit ? hit->first : now, .last = now, .expires = now + DNS_HIT_MEMORY};
    if (hit)
        *hit = latest;
    else
        dns_hits.update(&key, &latest);
}

// Turns the query into its reply. The ID and the question stay in place, as the client wrote them.
INLINE bool become_dns_answer(struct __sk_buff *skb, struct packet_context *packet, struct dns_answer *answer)
{
    const struct headers *headers = &packet->headers;
    const struct tuple *asked = &headers->tuple;
    u32 records = headers->payload_offset + DNS_HEADER_SIZE + packet->question.query.name_length +
                  DNS_TYPE_AND_CLASS_SIZE;
    u32 size = records + answer->length - headers->transport_offset;
    struct udp_header udp = {.ports = {asked->destination_port, asked->source_port},
                             .length = bpf_htons(size)};
    if (bpf_skb_change_tail(skb, headers->transport_offset + size, 0) ||
        !write_ip_header(skb, headers, &asked->destination, IPPROTO_UDP, size) ||
        bpf_skb_store_bytes(skb, headers->transport_offset, &udp, sizeof(udp), 0) ||
        bpf_skb_store_bytes(skb, headers->payload_offset + DNS_ID_SIZE, answer->header,
                            sizeof(answer->header), 0) ||
        bpf_skb_store_bytes(skb, records, answer->records, one_to(answer->length, sizeof(answer->records)),
                            0))
        return false;
    count_ttls_down(skb, answer, records, packet->question.asked);
    shuffle_addresses(skb, answer, records);
    if (answer->name_id)
        note_dns_hit(packet, answer->name_id);

    u64 sum = 0;
    LOOP (u32 done = 0; done < 3 * MAX_QUOTE && done < size; done += MAX_QUOTE)
        sum += sum_bytes(skb, packet, headers->transport_offset + done,
                         size - done < MAX_QUOTE ? size - done : MAX_QUOTE);
    // Both sums are patched into the empty field, as in `become_reset`. ENFORCE keeps the helper from reading
    // zero as "no checksum".
    u16 pseudo_header = sum_pseudo_header(&asked->destination, &asked->source, IPPROTO_UDP, size);
    return patch_transport_checksum(skb, headers, pseudo_header, BPF_F_PSEUDO_HDR | BPF_F_MARK_ENFORCE) &&
           patch_transport_checksum(skb, headers, fold(sum), BPF_F_MARK_ENFORCE);
}

// Copies a reply to the agent. The packet is in the reply direction of `client`'s flow, so only the server
// that was asked can have sent it.
INLINE void copy_dns_reply(struct __sk_buff *skb, struct packet_context *packet, const struct side *client)
{
    struct dns_exchange exchange;
    u32 length = payload_length(&packet->headers), place = client->pod % DNS_RATE_LIMITS;
    if (packet->headers.fragment != NOT_A_FRAGMENT ||
        !identify_exchange(skb, packet, &client->key, &exchange))
        return;
    u64 now = bpf_ktime_get_ns();
    struct dns_question *question = dns_questions.lookup(&exchange);
    if (question &&
        (now > question->expires || !same_address(&question->query.server, &client->key.destination)))
        question = NULL;
    if (question)
        observe(TIMING_DNS, (now - question->asked) / 1000);

    struct rate_limit *rate_limit = dns_rate_limits.lookup(&place);
    struct dns_reply *reply = NULL;
    if (length - DNS_HEADER_SIZE <= sizeof(reply->message) - DNS_HEADER_SIZE && rate_limit &&
        is_within_rate(rate_limit, DNS_REPLIES_PER_SECOND, now))
        reply = dns_replies.ringbuf_reserve(sizeof(*reply));
    if (reply) {
        reply->received = now;
        reply->client = client->key.source;
        reply->length = length;
        if (question)
            reply->question = *question;
        else
            reply->question.query.name_length = 0;
        reply->question.query.server = client->key.destination;
        bpf_skb_load_bytes(skb, packet->headers.payload_offset, reply->message,
                           one_to(length, sizeof(reply->message)));
        dns_replies.ringbuf_submit(reply, 0);
    }
    if (question)
        dns_questions.delete(&exchange);
}
