// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// bcc reads this first. It stands in for the kernel's headers, which nodes rarely have.
#define CONFIG_BPF_SYSCALL 1
// bcc brings its own copy of linux/bpf.h, which the system's would contradict.
#define __LINUX_BPF_H__

#include <linux/types.h>

typedef __u8 u8;
typedef __u16 u16;
typedef __u32 u32;
typedef __u64 u64;
typedef __s8 s8;
typedef __s16 s16;
typedef __s32 s32;
typedef __s64 s64;
typedef unsigned long size_t;
typedef unsigned long uintptr_t;
typedef _Bool bool;

#define true 1
#define false 0
#define NULL ((void *)0)
#define offsetof(type, member) __builtin_offsetof(type, member)
