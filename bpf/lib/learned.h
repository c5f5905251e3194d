// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// The addresses that pods have learned for the patterns of `domainNames`.
//
// Nothing is deleted when it expires. A new address takes the place of the one in its bucket that expires
// first, so this needs no agent.
#include "account.h"

struct empty_bucket {
    u32 zeros[sizeof(struct learned_bucket) / sizeof(u32)];
};

BPF_TABLE("array", u32, struct empty_bucket, empty_buckets, 1);

INLINE struct learned_key learned_key_of(u32 pod, const address_t *address)
{
    const u32 *words = address->words;
    u64 hash = mix_hash(mix_hash((u64)words[0] << 32 | words[1]) + ((u64)words[2] << 32 | words[3]));
    return (struct learned_key){.ifindex = pod, .bucket = hash % LEARNED_BUCKETS};
}

// The smaller of two numbers below 2 to the 63. It has no branch, since each would double the verifier's
// paths.
INLINE u64 least_of(u64 one, u64 other)
{
    u64 is_less = one - other;
    asm volatile("%0 s>>= 63" : "+r"(is_less));
    return other + ((one - other) & is_less);
}

INLINE void learn_address(u32 pod, const struct learned_address *given)
{
    struct learned_key key = learned_key_of(pod, &given->address);
    struct learned_bucket *bucket = learned.lookup(&key);
    if (!bucket) {
        u32 only = 0;
        struct learned_bucket *empty = (void *)empty_buckets.lookup(&only);
        if (empty)
            learned.insert(&key, empty);
        bucket = learned.lookup(&key);
    }
    if (!bucket)
        return;
    // The same address ranks first, and then the one that expires first. The low bits say where it is.
    u64 best = 1ULL << 62;
    bpf_spin_lock(&bucket->lock);
    LOOP (u32 index = 0; index < LEARNED_WAYS; index++) {
        struct learned_address *way = &bucket->ways[index];
        u64 is_same =
            is_zero(address_difference(&way->address, &given->address) | (way->pattern ^ given->pattern));
        best = least_of(best, ((way->expires + 1ULL) & (is_same - 1)) * LEARNED_WAYS + index);
    }
    struct learned_address *way = &bucket->ways[best % LEARNED_WAYS];
    if (best >= LEARNED_WAYS || way->expires < given->expires)
        *way = *given;
    bpf_spin_unlock(&bucket->lock);
}

// Lists the patterns under which a pod had this address at a time, among zeros.
INLINE void list_patterns(u32 pod, const address_t *address, u32 seconds, u32 *found)
{
    struct learned_key key = learned_key_of(pod, address);
    struct learned_bucket *bucket = learned.lookup(&key);
    if (!bucket) {
        __builtin_memset(found, 0, LEARNED_WAYS * sizeof(*found));
        return;
    }
    bpf_spin_lock(&bucket->lock);
    LOOP (u32 index = 0; index < LEARNED_WAYS; index++) {
        struct learned_address *way = &bucket->ways[index];
        u64 seconds_left = way->expires - least_of(way->expires, seconds);
        found[index] =
            way->pattern * is_zero(address_difference(&way->address, address) | is_zero(seconds_left));
    }
    bpf_spin_unlock(&bucket->lock);
}
