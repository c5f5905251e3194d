"""Keeping the WireGuard link, its peers and its routes as they should be. This is the same on every backend.

Under `prefer`, a peer's traffic moves into the link once a handshake shows that both ends can use it. Under
`require`, the routes lead nowhere else, whatever becomes of the link, the peer or the agent.
"""

import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from pyroute2 import IPRoute, NetlinkError

from dataplane.addresses import Address, Network, gateway_of, host_network
from dataplane.errors import DataplaneError
from dataplane.kernel.links import index_of
from dataplane.kernel.rtnl_write import Writer
from dataplane.kernel.tags import WIREGUARD_NAME
from dataplane.node.encryption import guard, removal
from dataplane.node.encryption.peers import NodeClaim, WireGuardPeers
from dataplane.node.encryption.plan import (
    EncryptionConfig,
    Mode,
    RoutePlan,
    encrypt_path,
    endpoint_address,
    range_routes,
)
from dataplane.node.encryption.pod_ranges import find_pod_ranges, is_within
from dataplane.node.encryption.routes import EncryptionRoutes
from dataplane.node.encryption.rules import ensure_rules, write_rules
from dataplane.node.encryption.sessions import PeerState, Session
from dataplane.node.encryption.wireguard import (
    KEEPALIVE_SECONDS,
    Device,
    WireGuardDevice,
    is_link_up,
    remove_link,
)
from dataplane.node.forwarding import loosen_rp_filter
from dataplane.node.host_links import HostLinks
from dataplane.node.paths import PeerPlan
from dataplane.problems import Problems
from dataplane.state import Endpoint, Peer, Uplink, WireGuardKey, WireGuardLink

# After `--encryption off`, the link stays until nothing has arrived for this long. A peer may be slow to see
# that the key has gone.
DRAIN_SECONDS = KEEPALIVE_SECONDS + 5.0

_THIS_NODE = ""  # in place of a peer's name
_FAILURES = (DataplaneError, OSError, NetlinkError)


@dataclass(frozen=True)
class EncryptionOptions:
    """The flags of encryption."""

    mode: Mode = Mode.OFF
    port: int = 0
    cluster_cidrs: tuple[Network, ...] = ()


class Encryption:
    """The part of `NodeNetwork` that encrypts. Any thread may read `config`, `is_ready` and the sessions."""

    def __init__(
        self, iproute: IPRoute, writer: Writer, options: EncryptionOptions, problems: Problems
    ) -> None:
        self._iproute, self._options, self._problems = iproute, options, problems
        self._device = WireGuardDevice(iproute, writer)
        self._peers = WireGuardPeers(writer, problems, self._device)
        self.routes = EncryptionRoutes(writer, problems)
        self._guard = guard.GuardTable()
        self.config: EncryptionConfig | None = None
        self._sessions: dict[str, Session] = {}  # by public key
        self._keys: dict[str, str | None] = {}  # of every peer, by name
        self._changed_nodes: set[str] = set()
        self._failing: set[str] = set()
        self._is_removed = self._are_ranges_outdated = False
        self._received, self._last_received = 0, time.monotonic()

    @property
    def is_in_use(self) -> bool:
        """Whether encryption is on, or its link has yet to go."""
        return self._options.mode is not Mode.OFF or is_link_up()

    @property
    def is_ready(self) -> bool:
        """Whether the node does all that `require` promises, and peers can know its key."""
        if self._options.mode is not Mode.REQUIRE:
            return True
        config = self.config
        return bool(config and config.key and config.own.wireguard == config.key and not self._failing)

    @property
    def is_incomplete(self) -> bool:
        """Whether `reconcile` should run again soon, as a write has failed or the pod range has changed."""
        if self._failing and (self._options.mode is not Mode.PREFER or index_of(WIREGUARD_NAME)):
            return True  # whereas a kernel without WireGuard is no reason to hurry
        return bool(self.routes.failed or self._peers.failed or self._are_ranges_outdated)

    def is_in_pod_range(self, addresses: Iterable[Address]) -> bool:
        """Whether the routes take one of these machines' addresses for a pod's, and need planning again."""
        ranges = self.config.pod_ranges if self.config else ()
        return any(address in each for address in addresses for each in ranges)

    def session_of(self, name: str) -> Session | None:
        return self._sessions.get(self._keys.get(name) or "")

    def state_of(self, name: str) -> PeerState | None:
        """A peer's state, or None while this node does not encrypt."""
        if not ((config := self.config) and config.link and config.is_sending and name in self._keys):
            return None
        return session.state if (session := self.session_of(name)) else PeerState.NO_KEY

    def states(self) -> dict[str, PeerState]:
        """Each peer's state, by name. It is empty while this node does not encrypt."""
        return {name: state for name in list(self._keys) if (state := self.state_of(name))}

    def faults(self) -> dict[str, PeerState]:
        """The states that are wrong. Under `prefer`, a peer without a key is not."""
        fine = {PeerState.ENCRYPTED, PeerState.CONNECTING}
        if self._options.mode is not Mode.REQUIRE:
            fine.add(PeerState.NO_KEY)
        return {name: state for name, state in self.states().items() if state not in fine}

    def find_pod_ranges(
        self, own: Peer, peers: Iterable[Peer], host_links: HostLinks, api_addresses: Iterable[Address]
    ) -> tuple[Network, ...]:
        if self._options.mode is not Mode.REQUIRE:
            return ()
        # A previous CNI may have left addresses of the pod CIDR on its links.
        held = (each for each in host_links.addresses if not is_within(host_network(each), own.pod_cidrs))
        given = self._options.cluster_cidrs
        ranges = find_pod_ranges([own, *peers], given, [*held, *api_addresses], host_links.on_link)
        ignored = "--cluster-cidr {} is ignored, since it holds the address of a node or of the API server"
        self._problems.set("--cluster-cidr", *(ignored.format(each) for each in given if each not in ranges))
        return tuple(ranges)

    def configure(
        self, own: Peer, host_links: HostLinks, mtu: int, pod_ranges: tuple[Network, ...], tunnels: bool
    ) -> EncryptionConfig | None:
        """Set the link up. `tunnels` says that all clear paths would lead through the VXLAN tunnel."""
        mode, port = self._options.mode, self._options.port
        if not self.is_in_use:
            self.config = None
            return None
        link, public_key = None, None
        gateways = tuple(map(gateway_of, own.pod_cidrs))
        if device := self._ensure_link(mtu, gateways):
            self._update_sessions(device)
            addresses = tuple(address for address in own.addresses if address in host_links.addresses)
            best_last = (*addresses, *gateways) if tunnels else (*gateways, *addresses)
            sources = tuple({address.version: address for address in best_last}.values())
            uplink = Uplink(WIREGUARD_NAME, index_of(WIREGUARD_NAME), "", mtu, sources)
            link, public_key = WireGuardLink(uplink, addresses, port), device.public_key
        is_required = mode is Mode.REQUIRE
        key = WireGuardKey(public_key, port, is_required) if public_key and mode is not Mode.OFF else None
        # Both ends leave the link when they see the key withdrawn.
        is_published = bool(own.wireguard and own.wireguard.public_key == public_key)
        is_sending = mode is not Mode.OFF or is_published
        self.config = EncryptionConfig(own, link, key, is_required, is_sending, pod_ranges)
        return self.config

    def check_pod_ranges(self, peer: Peer) -> None:
        """Note whether a peer that is new, or has other addresses now, calls for other ranges."""
        if (config := self.config) and config.is_required:
            is_beyond = not all(is_within(cidr, config.pod_ranges) for cidr in peer.pod_cidrs)
            self._are_ranges_outdated |= is_beyond or self.is_in_pod_range(peer.addresses)

    def plan(self, name: str, peer: Peer | None, clear: PeerPlan) -> PeerPlan:
        """Return the plan of a peer's path, encrypted if it is to be. `flush` writes what that takes."""
        config, claim = self.config, None
        if config and peer and clear.path:
            claim = self._claim_of(peer, clear.path.pod_cidrs, config)
            self._keys[name] = claim.public_key if claim else None
        elif name in self._keys:
            del self._keys[name]
        else:
            return clear
        self._peers.stage_node(name, claim)
        session = self.session_of(name)
        is_working = bool(session and session.state is PeerState.ENCRYPTED)
        # A peer that requires encryption would only drop what is sent in the clear.
        can_encrypt = is_working or bool(claim and peer and peer.wireguard and peer.wireguard.is_required)
        plan, routes = clear, RoutePlan()
        if config and peer and (config.is_required or (config.is_sending and can_encrypt)):
            plan, routes = encrypt_path(clear, peer, config, is_working=is_working)
        self.routes.stage(name, routes)
        return plan

    def flush(self) -> None:
        """Write what `plan` has changed."""
        self.routes.flush()
        if self.config and self.config.link:
            self._peers.flush()

    def reconcile(self, uplinks: Collection[Uplink], *, has_nat: bool) -> None:
        """Repair what differs from the plan. `has_nat` says that netfilter translates Services."""
        if (config := self.config) is None:
            self._remove_all()
            return
        self._is_removed = self._are_ranges_outdated = False
        with self._attempt("route encrypted traffic"):
            self.routes.stage(_THIS_NODE, range_routes(config))
            self.routes.reconcile()
            versions = {each.version for each in (*config.own.addresses, *config.own.pod_cidrs)}
            if config.link or config.is_required:
                ensure_rules(self._iproute, versions, config.own.pod_cidrs)
            else:
                write_rules(self._iproute, ())
        with self._attempt("filter unencrypted traffic"):
            self._guard.ensure(config, has_nat=has_nat)
        with self._attempt("set WireGuard's peers up"):
            if config.link:
                # Two nodes never switch at the same instant, and a node's packet to another's node port
                # comes in the clear although the pod's own packets to that node would not.
                for link in (*uplinks, config.link.link):
                    loosen_rp_filter(link.name, removal.SYSCTL_OWNER)
                self._peers.reconcile()

    def is_guard_intact(self) -> bool:
        with suppress(OSError):
            return self._guard.is_intact()
        return False

    def read_handshakes(self) -> bool:
        """Update the peers' states. Returns False if the link has changed, and the node needs reconciling."""
        if not ((config := self.config) and config.link):
            return True
        try:
            self._update_sessions(device := self._device.read())
            if not config.is_sending and time.monotonic() - self._last_received >= DRAIN_SECONDS:
                remove_link(self._iproute)
                return False
        except _FAILURES:
            return False
        is_same = config.key is None or (device.public_key, device.port) == config.key[:2]
        return is_same and device.peers.keys() ^ self._peers.claims.keys() <= self._peers.failed

    def take_changed_nodes(self) -> set[str]:
        """The peers with which WireGuard has begun or ceased to work since the last call."""
        changed, self._changed_nodes = self._changed_nodes, set()
        return changed

    def _ensure_link(self, mtu: int, gateways: tuple[Address, ...]) -> Device | None:
        """Returns None if there can be no link. If one is up, it raises, so that the key stays in use."""
        if is_link_up():
            self._forget_failure("encrypt")
            return self._device.ensure(self._options.port, mtu, gateways)
        is_optional = self._options.mode is Mode.PREFER
        with self._attempt("encrypt", ", so pods' traffic stays in the clear" if is_optional else ""):
            return self._device.ensure(self._options.port, mtu, gateways)
        return None

    def _claim_of(self, peer: Peer, cidrs: tuple[Network, ...], config: EncryptionConfig) -> NodeClaim | None:
        key, address = peer.wireguard, endpoint_address(config.own, peer)
        is_ours = key and config.key and key.public_key == config.key.public_key
        if not (config.link and key and address) or is_ours:
            return None
        session = self._sessions.setdefault(key.public_key, Session(time.monotonic()))
        networks = (*cidrs, *map(host_network, peer.addresses))
        return NodeClaim(key.public_key, Endpoint(address, key.port), networks, session.first_handshake)

    def _update_sessions(self, device: Device) -> None:
        now, unix_time, counters = time.monotonic(), time.time(), device.counters()
        for key in counters:
            self._sessions.setdefault(key, Session(now))
        for key, session in list(self._sessions.items()):
            was_working = session.state is PeerState.ENCRYPTED
            if key in counters:
                session.update(counters[key], now, unix_time)
            elif self._peers.nodes_with(key):  # the link is new, or someone has removed the peer
                self._sessions[key] = session = Session(now)
            else:
                del self._sessions[key]
            if was_working != (session.state is PeerState.ENCRYPTED):
                self._changed_nodes.update(self._peers.nodes_with(key))
        received = sum(each.received for each in counters.values())
        if received != self._received or (self.config and self.config.is_sending):
            self._received, self._last_received = received, now

    def _remove_all(self) -> None:
        if self._is_removed:
            return
        self._sessions.clear()
        self._guard = guard.GuardTable()
        self._peers.forget_failures()
        self.routes.forget_failures()
        for action in list(self._failing):
            self._forget_failure(action)
        self.routes.stage(_THIS_NODE, {})
        with self._attempt("remove what encryption left"):
            for leftover in removal.leftovers(self._iproute):
                leftover.remove()
            self._is_removed = True

    @contextmanager
    def _attempt(self, action: str, outcome: str = "") -> Iterator[None]:
        try:
            yield
        except _FAILURES as error:
            self._failing.add(action)
            self._problems.set(action, f"cannot {action}{outcome}: {error}")
        else:
            self._forget_failure(action)

    def _forget_failure(self, action: str) -> None:
        self._failing.discard(action)
        self._problems.clear(action)
