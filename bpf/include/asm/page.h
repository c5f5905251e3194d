// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// bcc sizes ring buffers in pages. The loader passes this machine's size.
#define PAGE_SIZE HOST_PAGE_SIZE
