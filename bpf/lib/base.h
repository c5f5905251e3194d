// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// Headers and small macros that every file uses.
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/in6.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/pkt_cls.h>

// bcc cannot link calls between BPF functions. Debug information for each inlined copy would
// take a third of the compile; without it, the verifier's log names the line of the outermost call.
#define INLINE static inline __attribute__((always_inline, nodebug))

// A loop that stays a loop, since unrolled ones cost compile time and stack.
#define LOOP _Pragma("clang loop unroll(disable)") for

#define READ_ONCE(value) (*(volatile typeof(value) *)&(value))

// Gives a length that is known to be from 1 to `most`, a power of two, in a form whose bounds the verifier
// can see.
#define one_to(length, most) \
    ({ \
        u64 bounded = (length); \
        asm volatile("%0 -= 1; %0 &= %1; %0 += 1" : "+r"(bounded) : "i"((most)-1)); \
        bounded; \
    })

#define SECOND 1000000000ULL
#define FAMILY_IPV4 2
#define FAMILY_IPV6 10
#define PACKET_FOR_THIS_HOST 0
#define LOOPBACK_IFINDEX 1

// Lets the packet go on, and other people's filters see it.
#define PASS TC_ACT_UNSPEC
