// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// All that differs between tc and XDP in reading and changing a packet.
#include "checksum.h"

#ifdef XDP
typedef struct xdp_md bpf_context_t;
#else
typedef struct __sk_buff bpf_context_t;
#endif

#define MAX_HEADER_OFFSET 2047

// `length` bytes of the packet at `offset`, or NULL. In assembly, because older verifiers lose
// track of the bounds check in the forms that LLVM gives to the same thing in C.
#define bytes_at(ctx, offset, length) \
    ({ \
        void *start, *end, *limit; \
        asm volatile("%0 = *(u32 *)(%3 + %6)\n" \
                     "%1 = *(u32 *)(%3 + %7)\n" \
                     "if %4 > %8 goto +4\n" \
                     "%0 += %4\n" \
                     "%2 = %0\n" \
                     "%2 += %5\n" \
                     "if %2 <= %1 goto +1\n" \
                     "%0 = 0\n" \
                     : "=&r"(start), "=&r"(end), "=&r"(limit) \
                     : "r"(ctx), "r"((u64)(offset)), "i"(length), "i"(offsetof(bpf_context_t, data)), \
                       "i"(offsetof(bpf_context_t, data_end)), "i"(MAX_HEADER_OFFSET)); \
        start; \
    })

#define header_at(ctx, offset, type) ((type *)bytes_at(ctx, offset, sizeof(type)))

#ifdef XDP

INLINE __be16 ether_type(bpf_context_t *ctx)
{
    struct ethhdr *ethernet = header_at(ctx, 0, struct ethhdr);
    return ethernet ? ethernet->h_proto : 0;
}

INLINE u32 frame_length(bpf_context_t *ctx)
{
    u64 start, end;
    asm volatile("%0 = *(u32 *)(%2 + %3); %1 = *(u32 *)(%2 + %4); %1 -= %0"
                 : "=&r"(start), "=&r"(end)
                 : "r"(ctx), "i"(offsetof(bpf_context_t, data)), "i"(offsetof(bpf_context_t, data_end)));
    return end;
}

INLINE bool patch_checksum_at(bpf_context_t *ctx, u32 offset, u16 change, u64 flags)
{
    u16 *checksum = header_at(ctx, offset, u16);
    if (!checksum)
        return false;
    if (!*checksum && (flags & BPF_F_MARK_MANGLED_0))
        return true;
    patch_checksum(checksum, change);
    if (!*checksum && (flags & BPF_F_MARK_MANGLED_0))
        *checksum = 0xffff;
    return true;
}

INLINE void patch_received_sum(bpf_context_t *ctx, u16 change)
{
}

#else

INLINE __be16 ether_type(bpf_context_t *ctx)
{
    return ctx->protocol;
}

INLINE u32 frame_length(bpf_context_t *ctx)
{
    return ctx->len;
}

// Patches a transport checksum. Only the helper knows whether the field holds a checksum, or the start of one
// that the NIC finishes.
INLINE bool patch_checksum_at(bpf_context_t *ctx, u32 offset, u16 change, u64 flags)
{
    return bpf_l4_csum_replace(ctx, offset, 0, change, flags) == 0;
}

// Patches skb->csum. Some NICs hand over the sum of the whole packet, which must follow every change to it.
INLINE void patch_received_sum(bpf_context_t *ctx, u16 change)
{
    bpf_csum_update(ctx, change);
}

#endif
