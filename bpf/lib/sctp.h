// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// SCTP's packets, and patching their checksum when a port changes.
//
// That is a CRC32c of the whole packet. A CRC is linear, so the change of the ports alone gives its change:
// theirs, times x to the power of the packet's bits, modulo the CRC's polynomial. The data is never read.
#include "packet_context.h"

// Polynomials are written as the CRC has them, with the coefficient of 1 in the highest bit.
#define CRC32C_POLYNOMIAL 0x82f63b78
#define X_TO_THE_8 (1U << (31 - 8))
#define MAX_CHUNKS_IN_FRAGMENT 512 // more chunks of data than a jumbo frame holds

struct sctp_header {
    struct ports ports;
    __be32 verification_tag;
    __le32 checksum;
};

struct chunk_header {
    u8 type;
    u8 flags;
    __be16 length; // without the padding to four bytes
};

INLINE bool has_sctp_header(const struct headers *headers)
{
    return headers->tuple.protocol == IPPROTO_SCTP && headers->content == CONTENT_PORTS;
}

// Whether the packet opens an association. Only such a packet has no verification tag.
INLINE bool is_sctp_init(struct __sk_buff *skb, const struct headers *headers)
{
    if (!has_sctp_header(headers))
        return false;
    struct sctp_header *sctp = header_at(skb, headers->transport_offset, struct sctp_header);
    return sctp && !sctp->verification_tag;
}

// All ones if the word's highest bit is set, and otherwise 0. In assembly, or LLVM would make a branch of it.
INLINE u64 mask_of_top_bit(u64 word)
{
    asm volatile("%0 <<= 32; %0 s>>= 63" : "+r"(word));
    return word;
}

INLINE u32 multiply_polynomials(u64 left, u64 right)
{
    u64 product = 0;
    LOOP (int power = 0; power < 32; power++) {
        product ^= right & mask_of_top_bit(left << power);
        right = right >> 1 ^ (CRC32C_POLYNOMIAL & mask_of_top_bit(right << 31));
    }
    return product;
}

// How the CRC of `length` bytes changes if the first four change by `change`, an exclusive or.
INLINE u32 crc_change(u32 change, u16 length)
{
    u32 factor = X_TO_THE_8;
    LOOP (int bit = 0; bit < 16 && length >> bit; bit++) {
        if (length >> bit & 1)
            change = multiply_polynomials(change, factor);
        factor = multiply_polynomials(factor, factor);
    }
    return change;
}

// The length of the SCTP packet. No header of a first fragment states it, so there it is taken to end with
// the last chunk that begins in the fragment. That holds for the usual case, a chunk that is sent again after
// the path's MTU has shrunk.
INLINE u32 sctp_length(struct __sk_buff *skb, struct packet_context *packet)
{
    const struct headers *headers = &packet->headers;
    if (headers->fragment == NOT_A_FRAGMENT)
        return headers->network_offset + headers->length - headers->transport_offset;
    packet->sctp.chunks_end = sizeof(struct sctp_header);
    LOOP (int chunks = 0; chunks < MAX_CHUNKS_IN_FRAGMENT; chunks++) {
        struct chunk_header chunk;
        u32 start = READ_ONCE(packet->sctp.chunks_end);
        if (!holds_transport(headers, start + sizeof(chunk)) ||
            bpf_skb_load_bytes(skb, headers->transport_offset + start, &chunk, sizeof(chunk)))
            break;
        packet->sctp.chunks_end += (bpf_ntohs(chunk.length) + 3) & ~3;
    }
    return READ_ONCE(packet->sctp.chunks_end);
}

// Whether the checksum has yet to be patched for the packet to leave as the reverse of `reply`.
INLINE bool needs_crc_patch(struct packet_context *packet, const struct tuple *reply)
{
    const struct headers *headers = &packet->headers;
    if (!has_sctp_header(headers))
        return false;
    __be16 source = headers->tuple.source_port ^ reply->destination_port;
    __be16 destination = headers->tuple.destination_port ^ reply->source_port;
    // The CRC reads these bytes in little-endian order, as x86-64 and arm64 do.
    packet->sctp.wanted_change = source | (u32)destination << 16;
    return packet->sctp.wanted_change != packet->sctp.patched_change;
}

INLINE bool patch_crc(struct __sk_buff *skb, struct packet_context *packet)
{
    u32 change = packet->sctp.wanted_change ^ packet->sctp.patched_change;
    packet->sctp.patched_change = packet->sctp.wanted_change;
    change = crc_change(change, sctp_length(skb, packet));
    struct sctp_header *sctp = header_at(skb, packet->headers.transport_offset, struct sctp_header);
    if (!sctp || !holds_transport(&packet->headers, sizeof(*sctp)))
        return false;
    // A sender that leaves the checksum to the NIC writes 0, and it must stay so.
    if (sctp->checksum)
        sctp->checksum ^= change;
    return true;
}
