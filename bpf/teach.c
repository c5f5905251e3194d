// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// Lets the agent add a learned address under its bucket's lock. The program is never attached.
#include "lib/learned.h"

int teach(struct __sk_buff *skb)
{
    struct teach_request request;
    if (bpf_skb_load_bytes(skb, 0, &request, sizeof(request)))
        return TC_ACT_SHOT;
    learn_address(request.ifindex, &request.learned);
    return TC_ACT_OK;
}
