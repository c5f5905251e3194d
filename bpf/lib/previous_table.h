// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// The flow table that this one replaces, for as long as its flows are being migrated.
#include "flow.h"
#include "stage.h"

// Its two indexes. They are held in arrays of maps, so that the agent can free them without a new load.
BPF_ARRAY_OF_MAPS(previous_index, "flow_index", 1);
BPF_ARRAY_OF_MAPS(previous_extra_index, "flow_index_extra", 1);

INLINE void *get_previous_index(void)
{
    int only = 0;
    return previous_index.lookup(&only);
}

INLINE void *get_previous_extra_index(void)
{
    int only = 0;
    return previous_extra_index.lookup(&only);
}

INLINE struct flow_reference *find_previous(struct tuple *key)
{
    void *index = get_previous_index();
    if (!index)
        return NULL;
    struct flow_reference *found = bpf_map_lookup_elem(index, key);
    if (found)
        return found;
    index = get_previous_extra_index();
    return index ? bpf_map_lookup_elem(index, key) : NULL;
}

// For a key that our table lacked: tail-calls STAGE_MIGRATE if the previous table has it, and starts the
// packet over if another CPU has migrated it meanwhile. Otherwise it returns.
INLINE void migrate_if_previous(struct __sk_buff *skb, struct packet_context *packet, struct tuple *key)
{
    if (!get_previous_index())
        return;
    struct flow_reference *reference = find_previous(key);
    if (reference) {
        packet->previous_slot = reference->slot;
        stages.call(skb, STAGE_MIGRATE);
    } else if (find_key(key)) { // a key is added to our index before it leaves the previous one
        stages.call(skb, STAGE_SLOW_PARSE);
    }
}
