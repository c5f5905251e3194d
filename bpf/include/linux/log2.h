// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// bcc includes this kernel header, and needs nothing from it.
