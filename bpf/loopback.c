// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// The hook on `lo`, for the node dialling a Service at one of its own addresses.
#include "lib/forward.h"

int to_loopback(struct __sk_buff *skb)
{
    return handle_packet(skb, HOOK_TO_LOOPBACK, ETHERNET_LINK);
}
