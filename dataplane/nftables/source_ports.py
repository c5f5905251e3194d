"""Works out which source ports a masqueraded flow may not keep, and which pods are exempt. It does no I/O."""

from collections.abc import Mapping

from dataplane.kernel.netfilter.sets import Elements, no_elements, text_of
from dataplane.nftables.elements import difference
from dataplane.state import NODE_PORTS, Frontend, FrontendKey, LocalNode, Protocol


class SourcePorts:
    """The elements of the sets `taken_ports` and `published`.

    Each method that takes a change returns the commands that bring the table up to date.
    """

    def __init__(self, node: LocalNode) -> None:
        self._node = node
        self._listening: set[tuple[Protocol, int]] = set()
        # Frontends at the node's addresses, with the local pods that they lead to at the same port.
        self._frontends: dict[FrontendKey, frozenset[str]] = {}
        self._elements = no_elements()

    def all(self) -> Elements:
        return self._elements

    def set_node(self, node: LocalNode, frontends: Mapping[FrontendKey, Frontend]) -> str:
        former, self._node = self._node, node
        if (former.addresses, former.pod_cidrs) == (node.addresses, node.pod_cidrs):
            return ""
        self._frontends.clear()
        return self.update_frontends(frontends) + self._refresh()

    def update_frontends(self, changes: Mapping[FrontendKey, Frontend | None]) -> str:
        changed = False
        for key, frontend in changes.items():
            if key.address in self._node.addresses:
                former = self._frontends.pop(key, None)
                pods = self._pods_at_same_port(key, frontend) if frontend else frozenset()
                if pods or (frontend and key.port not in NODE_PORTS):
                    self._frontends[key] = pods
                changed |= former != self._frontends.get(key)
        return self._refresh() if changed else ""

    def set_listening(self, ports: set[tuple[Protocol, int]]) -> str:
        former, self._listening = self._listening, ports
        return self._refresh() if former != ports else ""

    def _pods_at_same_port(self, key: FrontendKey, frontend: Frontend) -> frozenset[str]:
        return frozenset(
            text_of(address)
            for address, port in frontend.backends
            if port == key.port and any(address in cidr for cidr in self._node.pod_cidrs)
        )

    def _refresh(self) -> str:
        former, self._elements = self._elements, no_elements()
        for protocol, port in {*self._listening, *((key.protocol, key.port) for key in self._frontends)}:
            self._elements["taken_ports"][f"{protocol.value} . {port}"] = ""
        for (address, port, protocol), pods in self._frontends.items():
            for pod in pods:
                self._elements[f"published{address.version}"][f"{pod} . {protocol.value} . {port}"] = ""
        return difference(former, self._elements)
