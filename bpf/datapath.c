// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// The whole datapath. The loader joins these files into one text, as bcc needs it.
#define BPF_LICENSE GPL

#include "pod.c"
#include "uplink.c"
#include "loopback.c"
#include "stages.c"
#include "sweep.c"
#include "inspect.c"
