// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// Following a TCP connection, to learn when it is over and what it sends twice. No packet is dropped for its
// numbers, and no stray one may end a flow, so each sign of an end must agree with what the peer has said.
#include "parse.h"

// How far a sender may be ahead of the last acknowledgement for its reset to be believed.
#define MAX_IN_FLIGHT (1 << 25)

// The value of `unanswered` at which a side is waiting for its peer. Data and a FIN set it at once, and
// probes count up to it.
#define AWAITS_ANSWER 4

INLINE u32 sequence_end(const struct headers *headers)
{
    return headers->sequence + payload_length(headers) + (headers->tcp_flags & (TCP_SYN | TCP_FIN) ? 1 : 0);
}

// Whether a reset's numbers agree with the connection.
INLINE bool is_real_reset(const struct headers *headers, const struct side *side, const struct side *other)
{
    // The answer to a SYN.
    if (!side->packets)
        return (headers->tcp_flags & TCP_ACK) && headers->acknowledgement == other->next_sequence;
    if (headers->sequence == other->acknowledged)
        return true;
    return headers->sequence == side->next_sequence &&
           (!other->packets || headers->sequence - other->acknowledged < MAX_IN_FLIGHT);
}

// Notes a segment that a live peer would answer: the next in order, the oldest that is unacknowledged, or
// a probe for a keepalive or a closed window.
INLINE void expect_answer(const struct headers *headers, struct side *side, const struct side *other)
{
    u32 ahead = headers->sequence - other->acknowledged;
    if (side->unanswered & AWAITS_ANSWER)
        return;
    if (ahead == ~0U)
        side->unanswered++;
    else if (sequence_end(headers) != headers->sequence &&
             (!ahead || (headers->sequence == side->next_sequence && ahead < MAX_IN_FLIGHT)))
        side->unanswered = AWAITS_ANSWER;
}

// Counts a segment that begins before the end of what its side has sent. One that is far from there is a
// stray, or follows one, and the count goes on from it.
INLINE void count_retransmit(const struct headers *headers, struct side *side, u32 end)
{
    u32 highest = side->highest_sequence;
    if (highest - headers->sequence - 1 < MAX_IN_FLIGHT && highest) {
        // A keepalive begins one byte early, and may carry that byte.
        if (end != headers->sequence && (payload_length(headers) != 1 || end != highest))
            side->retransmits++;
        if (highest - end < MAX_IN_FLIGHT)
            return;
    }
    side->highest_sequence = end;
}

// Updates the flow's TCP state. True if this packet completes the handshake or ends the connection.
INLINE bool follow_tcp(const struct headers *headers, struct flow *flow, struct side *side,
                       struct side *other)
{
    u8 flags = headers->tcp_flags;
    if (flags & TCP_RST) {
        if (!is_real_reset(headers, side, other))
            return false;
        side->sent_reset = true;
        return true;
    }
    side->sent_reset = false;
    other->unanswered = 0;
    if (!(flags & TCP_SYN))
        expect_answer(headers, side, other);

    u32 end = sequence_end(headers);
    count_retransmit(headers, side, end);
    // After a FIN, a retransmission must not move the number that its acknowledgement will carry.
    if (!side->sent_fin || (flags & (TCP_SYN | TCP_FIN)) || (s32)(end - side->next_sequence) > 0) {
        side->next_sequence = end;
        side->sent_fin = flags & TCP_FIN;
    }

    if (flags & TCP_FIN && !side->acknowledged_fin)
        side->closed_first = !other->sent_fin || headers->acknowledgement != other->next_sequence;

    if (!(flags & TCP_ACK))
        return false;
    side->acknowledged = headers->acknowledgement;
    if (flags & TCP_SYN) {
        side->acknowledged_fin = other->acknowledged_fin = false;
    } else if (headers->acknowledgement == other->next_sequence && other->packets) {
        bool first = !flow->confirmed;
        flow->confirmed = true;
        side->acknowledged_fin = other->sent_fin;
        return first | (side->acknowledged_fin & other->acknowledged_fin);
    }
    return false;
}

INLINE bool is_closed(const struct flow *flow)
{
    const struct side *client = &flow->sides[ORIGINAL], *server = &flow->sides[REPLY];
    return client->sent_reset | server->sent_reset | (client->acknowledged_fin & server->acknowledged_fin);
}

INLINE bool is_half_closed(const struct flow *flow)
{
    return flow->sides[ORIGINAL].acknowledged_fin | flow->sides[REPLY].acknowledged_fin;
}

// Whether a closed, masqueraded connection is to keep its port for a while. A server that has closed first is
// in TIME_WAIT, and would take another client's SYN from that address and port for an old one.
INLINE bool holds_port(const struct flow *flow)
{
    const struct side *client = &flow->sides[ORIGINAL], *server = &flow->sides[REPLY];
    return flow->masqueraded & server->closed_first & client->acknowledged_fin & server->acknowledged_fin;
}
