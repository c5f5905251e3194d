// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// The whole tc datapath. The loader joins these files into one text, as bcc needs it.
//
// Each hook calls `handle_packet` in lib/forward.h, which is the fast path. A packet that needs more goes on
// by tail call to the stages, which lib/stage.h lists. lib/layout.h says what the maps hold.
#define BPF_LICENSE GPL

#include "pod.c"
#include "uplink.c"
#include "loopback.c"
#include "stages.c"
#include "sweep.c"
#include "inspect.c"
#include "teach.c"
