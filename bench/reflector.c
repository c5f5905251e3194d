// The load generator of the node-port suite. It runs on the far end of a node's link, and turns each
// packet that the node has forwarded back into the one that the client sent.
#include <linux/if_ether.h>

#define UDP_SIZE 8
#define FRAME_SIZE(ip_size) (ETH_HLEN + (ip_size) + UDP_SIZE + PAYLOAD_SIZE)

// bench/forwarding.py knows these layouts.
struct loop {
    u64 budget;     // bounds the run, should nobody stop it
    u64 headers[8]; // the client's, from Ethernet to UDP
};

struct counts {
    u64 reflected;
    u64 drained;
};

BPF_TABLE_PINNED("array", u32, struct loop, loops, 1, PIN_FOLDER "/loop");
BPF_TABLE_PINNED("array", u32, struct counts, counters, 1, PIN_FOLDER "/counts");

static inline __attribute__((always_inline)) int reflect_family(struct xdp_md *ctx, struct loop *loop,
                                                                struct counts *counts, const int ip_size)
{
    void *frame = (void *)(long)ctx->data;
    if (frame + FRAME_SIZE(ip_size) > (void *)(long)ctx->data_end)
        return XDP_PASS;
    u16 *udp = frame + ETH_HLEN + ip_size, *payload = udp + UDP_SIZE / 2;
    if (udp[1] != bpf_htons(BACKEND_PORT) || payload[1] != bpf_htons(MAGIC))
        return XDP_PASS;
    if (counts->reflected >= loop->budget) {
        counts->drained++;
        return XDP_DROP;
    }
    counts->reflected++;
    __builtin_memcpy(__builtin_assume_aligned(frame, 8), loop->headers, ETH_HLEN + ip_size + UDP_SIZE);
    // The payload holds the complement of the client's port, so one checksum fits every flow.
    udp[0] = ~payload[0];
    return XDP_TX;
}

int reflect(struct xdp_md *ctx)
{
    u32 only = 0;
    struct loop *loop = loops.lookup(&only);
    struct counts *counts = counters.lookup(&only);
    struct ethhdr *ethernet = (void *)(long)ctx->data;
    if (!loop || !counts || (void *)(ethernet + 1) > (void *)(long)ctx->data_end)
        return XDP_PASS;
    if (ethernet->h_proto == bpf_htons(ETH_P_IP))
        return reflect_family(ctx, loop, counts, 20);
    return ethernet->h_proto == bpf_htons(ETH_P_IPV6) ? reflect_family(ctx, loop, counts, 40) : XDP_PASS;
}
