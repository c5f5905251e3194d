"""What a group of addresses stands for. Equal definitions give the same `Group`."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Protocol
from urllib.parse import quote

from control.model.names import KnownPod
from control.model.objects import NamedPort
from control.model.policy.peer_index import PeerIndex
from control.model.policy.selectors import Selection, Selector, matches, text_of
from control.model.policy.texts import abridged
from dataplane.policy_state import Group, Prefix, network_of


class Definition(Protocol):
    @property
    def group(self) -> Group: ...

    def members(self, census: PeerIndex) -> set[Prefix]: ...

    def has(self, prefix: Prefix, census: PeerIndex) -> bool:
        """Whether it is one of `members`."""


def is_within(address: Prefix, networks: Iterable[Prefix]) -> bool:
    number, bits = int.from_bytes(address[:-1], "big"), address[-1]
    return any(
        len(network) == len(address)
        and not (number ^ int.from_bytes(network[:-1], "big")) >> bits - network[-1]
        for network in networks
    )


def _text_of(prefixes: Iterable[Prefix]) -> str:
    return abridged([str(network_of(prefix)) for prefix in prefixes])


@lru_cache(maxsize=1)  # each of a policy's peers asks in turn
def _text_of_attachments(networks: frozenset[str]) -> str:
    return abridged(sorted(map(quote, networks)))


@dataclass(frozen=True)
class Block:
    networks: tuple[Prefix, ...]
    excepted: tuple[Prefix, ...] = ()

    @cached_property
    def text(self) -> str:
        return _text_of(self.networks) + (f" except {_text_of(self.excepted)}" if self.excepted else "")

    def holds(self, address: Prefix) -> bool:
        return is_within(address, self.networks) and not is_within(address, self.excepted)


@dataclass(frozen=True)
class Fixed:
    group: Group
    prefixes: tuple[Prefix, ...]

    @classmethod
    def of_networks(cls, prefixes: tuple[Prefix, ...]) -> "Fixed":
        return cls(Group(_text_of(prefixes), of_networks=True), prefixes)

    def members(self, census: PeerIndex) -> set[Prefix]:
        return set(self.prefixes)

    def has(self, prefix: Prefix, census: PeerIndex) -> bool:
        return prefix in self.prefixes


@dataclass(frozen=True)
class Pods:
    """Their addresses on `networks` if given, else their own. `port` and `block` narrow it further."""

    selection: Selection
    networks: frozenset[str] | None = None
    port: NamedPort | None = None
    block: Block | None = None

    @property
    def group(self) -> Group:
        words = [str(self.selection)]
        if self.networks:
            words.append(f"on {_text_of_attachments(self.networks)}")
        if self.block:
            words.append(f"within {self.block.text}")
        if self.port:
            words.append(f"whose port {self.port.name} is {self.port.container_port}/{self.port.protocol}")
        return Group(" ".join(words))

    def members(self, census: PeerIndex) -> set[Prefix]:
        pods: Iterable[KnownPod] = census.select(self.selection)
        if self.port:
            pods = [pod for pod in pods if self.port in pod.ports]
        if self.networks:
            interfaces = (each for pod in pods for each in census.interfaces.get(pod, ()))
            found = {
                prefix for each in interfaces if each.network in self.networks for prefix in each.prefixes
            }
        else:
            found = {prefix for pod in pods for prefix in pod.prefixes}
        unsure = found if self.networks or self.block else found.intersection(census.names.contested)
        found -= {prefix for prefix in unsure if not self.has(prefix, census)}
        return found

    def has(self, prefix: Prefix, census: PeerIndex) -> bool:
        if self.block and not self.block.holds(prefix):
            return False
        if self.networks:
            return any(self._takes(census.secondary_owner(each, prefix), census) for each in self.networks)
        return self._takes(census.names.owner_of(prefix), census)

    def _takes(self, pod: KnownPod | None, census: PeerIndex) -> bool:
        return (
            pod is not None
            and census.selects(self.selection, pod)
            and (not self.port or self.port in pod.ports)
        )


@dataclass(frozen=True)
class Nodes:
    selector: Selector

    @property
    def group(self) -> Group:
        return Group(f"nodes {text_of(self.selector)}" if self.selector else "all nodes")

    def members(self, census: PeerIndex) -> set[Prefix]:
        return {prefix for prefix in census.node_addresses.names_at if self.has(prefix, census)}

    def has(self, prefix: Prefix, census: PeerIndex) -> bool:
        names = census.node_addresses.names_at.get(prefix, ())
        return any(matches(self.selector, census.node_labels[name]) for name in names)


class PodCidrs:
    group = Group("pod CIDRs", of_networks=True)

    def members(self, census: PeerIndex) -> set[Prefix]:
        return set(census.pod_cidrs.names_at)

    def has(self, prefix: Prefix, census: PeerIndex) -> bool:
        return prefix in census.pod_cidrs.names_at


class Owned:
    """A node's gateway address counts: it is the source of what the node sends into the tunnel."""

    group = Group("addresses with a known owner")
    _pods = Pods(Selection())

    def members(self, census: PeerIndex) -> set[Prefix]:
        found = self._pods.members(census)
        found.update(census.gateways.names_at)
        return found

    def has(self, prefix: Prefix, census: PeerIndex) -> bool:
        return prefix in census.gateways.names_at or self._pods.has(prefix, census)


class ClusterIps:
    group = Group("ClusterIPs")

    def members(self, census: PeerIndex) -> set[Prefix]:
        return set(census.cluster_ips.names_at)

    def has(self, prefix: Prefix, census: PeerIndex) -> bool:
        return prefix in census.cluster_ips.names_at


def covers(definition: Definition, address: Prefix, census: PeerIndex) -> bool:
    if isinstance(definition, PodCidrs):
        return is_within(address, census.pod_cidrs.names_at)
    if isinstance(definition, Fixed):
        return is_within(address, definition.prefixes)
    return definition.has(address, census)
