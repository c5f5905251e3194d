"""The kernel's interfaces: netlink, netfilter, sysctls and namespaces. Nothing here decides anything."""
