"""The netlink backend: one nftables table over the kernel's routing and connection tracking."""
