"""Asks the cluster's DNS for a name that is to be traced, as a pod would."""

from collections.abc import Collection
from contextlib import suppress

from dataplane.addresses import Address, parse_address
from dataplane.errors import DataplaneError

_SECONDS = 3
_CLUSTER_DOMAIN = "cluster.local"
_DOTS_FOR_NO_SEARCH = 5  # the kubelet's `ndots`


def look_up(name: str, servers: Collection[Address], namespace: str | None) -> list[Address]:
    """The name's addresses in both families. `namespace` is that of the pod whose search list applies."""
    import dns.exception  # the resolver takes memory that an agent otherwise spares
    import dns.resolver

    if not servers:
        raise DataplaneError(f"cannot look up {name}, as the agent knows no DNS server: give its address")
    resolver = dns.resolver.Resolver(configure=False)
    resolver.nameservers = list(map(str, servers))
    is_searched = namespace and name.count(".") < _DOTS_FOR_NO_SEARCH and not name.endswith(".")
    suffixes = (f".{namespace}.svc.{_CLUSTER_DOMAIN}", f".svc.{_CLUSTER_DOMAIN}") if is_searched else ()
    for suffix in (*suffixes, ""):
        try:
            # Like a pod's resolver, and unlike dnspython's search, this goes on after a refusal.
            with suppress(dns.resolver.NXDOMAIN, dns.resolver.NoAnswer, dns.resolver.NoNameservers):
                addresses = resolver.resolve_name(name + suffix, lifetime=_SECONDS).addresses()
                return sorted(map(parse_address, addresses), key=lambda each: (each.version, int(each)))
        except dns.exception.DNSException as error:
            raise DataplaneError(f"cannot look up {name}: {error}") from None
    raise DataplaneError(f"the cluster's DNS gives no address for {name}")
