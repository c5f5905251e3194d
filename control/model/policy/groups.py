"""Defines the groups of addresses that rules refer to. Equal definitions give the same `Group`."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Protocol
from urllib.parse import quote

from control.model.names import KnownPod
from control.model.objects import NamedPort
from control.model.policy.peer_index import PeerIndex
from control.model.policy.selectors import PodSelection, Selector, matches, text_of
from dataplane.policy_state import Group, Prefix, network_of

_LONGEST_LIST, _LONGEST_HEAD = 200, 80


class GroupDefinition(Protocol):
    """Says which addresses belong to a group."""

    @property
    def group(self) -> Group: ...

    def members(self, peer_index: PeerIndex) -> set[Prefix]: ...

    def has(self, prefix: Prefix, peer_index: PeerIndex) -> bool:
        """Whether the prefix is one of `members`."""


def is_within(address: Prefix, networks: Iterable[Prefix]) -> bool:
    number, bits = int.from_bytes(address[:-1], "big"), address[-1]
    return any(
        len(network) == len(address)
        and not (number ^ int.from_bytes(network[:-1], "big")) >> bits - network[-1]
        for network in networks
    )


def _abridged(words: Sequence[str]) -> str:
    """Join words into a name of bounded length. Distinct lists give distinct names.

    The words must hold no comma or space.
    """
    text = ",".join(words)
    if len(text) <= _LONGEST_LIST:
        return text
    head = text[:_LONGEST_HEAD].rsplit(",", 1)[0]
    return f"{head},... ({len(words)} in all, {hashlib.blake2b(text.encode(), digest_size=12).hexdigest()})"


def _text_of(prefixes: Iterable[Prefix]) -> str:
    return _abridged([str(network_of(prefix)) for prefix in prefixes])


@lru_cache(maxsize=1)  # each of a policy's peers asks in turn
def _text_of_attachments(networks: frozenset[str]) -> str:
    return _abridged(sorted(map(quote, networks)))


@dataclass(frozen=True)
class CidrBlock:
    """An ipBlock: some networks, less the `excepted` ones."""

    networks: tuple[Prefix, ...]
    excepted: tuple[Prefix, ...] = ()

    @cached_property
    def text(self) -> str:
        return _text_of(self.networks) + (f" except {_text_of(self.excepted)}" if self.excepted else "")

    def holds(self, address: Prefix) -> bool:
        return is_within(address, self.networks) and not is_within(address, self.excepted)


@dataclass(frozen=True)
class FixedGroup:
    """A group whose members never change."""

    group: Group
    prefixes: tuple[Prefix, ...]

    @classmethod
    def of_networks(cls, prefixes: tuple[Prefix, ...]) -> "FixedGroup":
        return cls(Group(_text_of(prefixes), of_networks=True), prefixes)

    def members(self, peer_index: PeerIndex) -> set[Prefix]:
        return set(self.prefixes)

    def has(self, prefix: Prefix, peer_index: PeerIndex) -> bool:
        return prefix in self.prefixes


@dataclass(frozen=True)
class PodGroup:
    """The addresses of the selected pods: on the secondary `networks` if given, else the primary ones.

    `port` keeps only the pods that declare it, and `block` only the addresses within it.
    """

    selection: PodSelection
    networks: frozenset[str] | None = None
    port: NamedPort | None = None
    block: CidrBlock | None = None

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

    def members(self, peer_index: PeerIndex) -> set[Prefix]:
        pods: Iterable[KnownPod] = peer_index.select(self.selection)
        if self.port:
            pods = [pod for pod in pods if self.port in pod.ports]
        if self.networks:
            interfaces = (each for pod in pods for each in peer_index.interfaces.get(pod, ()))
            found = {
                prefix for each in interfaces if each.network in self.networks for prefix in each.prefixes
            }
        else:
            found = {prefix for pod in pods for prefix in pod.prefixes}
        unsure = found if self.networks or self.block else found.intersection(peer_index.names.contested)
        found -= {prefix for prefix in unsure if not self.has(prefix, peer_index)}
        return found

    def has(self, prefix: Prefix, peer_index: PeerIndex) -> bool:
        if self.block and not self.block.holds(prefix):
            return False
        if self.networks:
            return any(
                self._takes(peer_index.secondary_owner(each, prefix), peer_index) for each in self.networks
            )
        return self._takes(peer_index.names.owner_of(prefix), peer_index)

    def _takes(self, pod: KnownPod | None, peer_index: PeerIndex) -> bool:
        return (
            pod is not None
            and peer_index.selects(self.selection, pod)
            and (not self.port or self.port in pod.ports)
        )


@dataclass(frozen=True)
class NodeGroup:
    """The addresses of the selected nodes."""

    selector: Selector

    @property
    def group(self) -> Group:
        return Group(f"nodes {text_of(self.selector)}" if self.selector else "all nodes")

    def members(self, peer_index: PeerIndex) -> set[Prefix]:
        return {prefix for prefix in peer_index.node_addresses.names_at if self.has(prefix, peer_index)}

    def has(self, prefix: Prefix, peer_index: PeerIndex) -> bool:
        names = peer_index.node_addresses.names_at.get(prefix, ())
        return any(matches(self.selector, peer_index.node_labels[name]) for name in names)


class PodCidrGroup:
    """The pod CIDRs of all nodes."""

    group = Group("pod CIDRs", of_networks=True)

    def members(self, peer_index: PeerIndex) -> set[Prefix]:
        return set(peer_index.pod_cidrs.names_at)

    def has(self, prefix: Prefix, peer_index: PeerIndex) -> bool:
        return prefix in peer_index.pod_cidrs.names_at


class KnownAddressGroup:
    """The addresses in the pod CIDRs whose owner is known.

    A node's gateway address counts: it is the source of what the node sends into the tunnel.
    """

    group = Group("addresses with a known owner")
    _pods = PodGroup(PodSelection())

    def members(self, peer_index: PeerIndex) -> set[Prefix]:
        found = self._pods.members(peer_index)
        found.update(peer_index.gateways.names_at)
        return found

    def has(self, prefix: Prefix, peer_index: PeerIndex) -> bool:
        return prefix in peer_index.gateways.names_at or self._pods.has(prefix, peer_index)


class ClusterIpGroup:
    """The ClusterIPs of all Services."""

    group = Group("ClusterIPs")

    def members(self, peer_index: PeerIndex) -> set[Prefix]:
        return set(peer_index.cluster_ips.names_at)

    def has(self, prefix: Prefix, peer_index: PeerIndex) -> bool:
        return prefix in peer_index.cluster_ips.names_at


def covers(definition: GroupDefinition, address: Prefix, peer_index: PeerIndex) -> bool:
    """Whether the address is a member of the group, or lies within one."""
    if isinstance(definition, PodCidrGroup):
        return is_within(address, peer_index.pod_cidrs.names_at)
    if isinstance(definition, FixedGroup):
        return is_within(address, definition.prefixes)
    return definition.has(address, peer_index)
