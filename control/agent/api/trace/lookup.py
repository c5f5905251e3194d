"""Asks the cluster's DNS for a name that is to be traced, as a pod would."""

from collections.abc import Collection

from dataplane.addresses import Address, parse_address
from dataplane.errors import DataplaneError

_SECONDS = 3
_CLUSTER_DOMAIN = "cluster.local"
_DOTS_FOR_NO_SEARCH = 5  # the kubelet's `ndots`


def look_up(name: str, servers: Collection[Address], namespace: str | None) -> list[Address]:
    """The name's addresses in both families. `namespace` is that of the pod whose search list applies."""
    import dns.exception  # the resolver takes memory that an agent otherwise spares
    import dns.name
    import dns.resolver

    if not servers:
        raise DataplaneError(f"cannot look up {name}, as the agent knows no DNS server: give its address")
    resolver = dns.resolver.Resolver(configure=False)
    resolver.nameservers, resolver.ndots = list(map(str, servers)), _DOTS_FOR_NO_SEARCH
    suffixes = (f"{namespace}.svc.{_CLUSTER_DOMAIN}", f"svc.{_CLUSTER_DOMAIN}") if namespace else ()
    try:
        resolver.search = list(map(dns.name.from_text, suffixes))
        answers = resolver.resolve_name(name, search=True, lifetime=_SECONDS)
    except (dns.resolver.NXDOMAIN, dns.resolver.NoAnswer):
        raise DataplaneError(f"the cluster's DNS has no address for {name}") from None
    except dns.exception.DNSException as error:
        raise DataplaneError(f"cannot look up {name}: {error}") from None
    return sorted(map(parse_address, answers.addresses()), key=lambda each: (each.version, int(each)))
