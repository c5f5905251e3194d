// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// Tags for our next hook, in skb->tc_index. That hook may be of another release, so the values are fixed.
#define ALREADY_HANDLED 0xd9a7 // the next hook lets it pass
#define BOUND_FOR_POD 0xd9a8   // `from_pod` is to redirect it into its pod
#define LEFT_AN_UPLINK 0xd9a9  // the link below it, if hooked too, has nothing to do
#define SKIPPED_BRIDGE 0xd9ab  // it comes in on a bridge, but netfilter has yet to see it
#define DETOURED_REPLY 0xd9ac  // it is back from the detour, and may need another route
#define TO_BE_ROUTED 0xd9ad    // it comes in on a link only to be rid of the stack's route
#define STRIPPED_OF_GRE 0xd9ae // it comes in on a GRE link again, without its outer headers
