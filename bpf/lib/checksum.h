// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// Internet checksums. A "change" is the ones' complement sum of new bytes minus old ones.
#include "tuple.h"

INLINE u16 fold(u64 sum)
{
    sum = (sum & 0xffffffff) + (sum >> 32);
    sum = (sum & 0xffff) + (sum >> 16);
    sum = (sum & 0xffff) + (sum >> 16);
    return sum + (sum >> 16);
}

INLINE u64 word_change(u32 old, u32 new)
{
    return (u64)(u32)~old + new;
}

INLINE u64 address_change(const address_t *old, const address_t *new)
{
    return word_change(old->words[0], new->words[0]) + word_change(old->words[1], new->words[1]) +
           word_change(old->words[2], new->words[2]) + word_change(old->words[3], new->words[3]);
}

INLINE void patch_checksum(u16 *checksum, u64 change)
{
    *checksum = ~fold((u16) ~*checksum + change);
}
