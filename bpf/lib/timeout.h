// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// How long a silent flow is kept. TCP's times are conntrack's on a node with kube-proxy, but for the first
// two.
#include "tcp.h"

#define CLOSED_TIMEOUT (2 * SECOND)     // for stragglers; its record waits that long
#define HELD_PORT_TIMEOUT (65 * SECOND) // Linux's TIME_WAIT, whose timers may run late
#define SYN_SENT_TIMEOUT (120 * SECOND)
#define SYN_RECEIVED_TIMEOUT (60 * SECOND)
#define UNACKNOWLEDGED_TIMEOUT (300 * SECOND)
#define FIN_WAIT_TIMEOUT (120 * SECOND)
#define CLOSE_WAIT_TIMEOUT (3600 * SECOND)
#define LAST_ACK_TIMEOUT (30 * SECOND)
#define EXCHANGE_TIMEOUT (30 * SECOND)
#define STREAM_TIMEOUT (120 * SECOND)
#define SCTP_TIMEOUT (210 * SECOND) // several of its heartbeats
#define NO_TIMEOUT (~0ULL)

INLINE u64 tcp_timeout(const struct flow *flow)
{
    const struct side *client = &flow->sides[ORIGINAL], *server = &flow->sides[REPLY];
    if (is_closed(flow))
        return holds_port(flow) && flow->client == CLIENT_UNREPORTED ? HELD_PORT_TIMEOUT : CLOSED_TIMEOUT;
    if (!flow->confirmed)
        return flow->saw_syn && server->packets ? SYN_RECEIVED_TIMEOUT : SYN_SENT_TIMEOUT;
    if (!((client->unanswered | server->unanswered) & AWAITS_ANSWER))
        return is_half_closed(flow) ? CLOSE_WAIT_TIMEOUT : NO_TIMEOUT;
    if (client->sent_fin & server->sent_fin)
        return LAST_ACK_TIMEOUT;
    const struct side *waiting = client->unanswered & AWAITS_ANSWER ? client : server;
    return waiting->sent_fin ? FIN_WAIT_TIMEOUT : UNACKNOWLEDGED_TIMEOUT;
}

INLINE u64 idle_timeout(const struct flow *flow, const struct settings *settings)
{
    if (flow->sides[ORIGINAL].key.protocol == IPPROTO_SCTP)
        return SCTP_TIMEOUT;
    if (flow->sides[ORIGINAL].key.protocol != IPPROTO_TCP)
        return flow->confirmed ? STREAM_TIMEOUT : EXCHANGE_TIMEOUT;
    u64 timeout = tcp_timeout(flow);
    return flow->confirmed && settings->tcp_idle_timeout < timeout ? settings->tcp_idle_timeout : timeout;
}

INLINE bool has_expired(const struct flow *flow, const struct settings *settings, u64 now)
{
    // Signed, as another CPU may have read the clock later.
    return (s64)(now - flow->last_seen) > (s64)idle_timeout(flow, settings);
}

// Whether its slot may go to a new flow at no loss.
INLINE bool is_over(const struct flow *flow, const struct settings *settings, u64 now)
{
    return is_closed(flow) || has_expired(flow, settings, now);
}
