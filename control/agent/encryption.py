"""Publishing this node's WireGuard key, following the handshakes with its peers, and reporting on both."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from control.agent.loop import Loop
from control.agent.peers import PeerPaths
from control.model.nodes import annotations_for
from control.model.objects import NodeAnnotations
from dataplane.node.encryption.encryption import Encryption
from dataplane.node.encryption.sessions import PEER_FAULT_START, PeerState
from dataplane.problems import Problems, some_nodes

_PERIOD_SECONDS = 1.0
_SHARE_OF_A_CORE = 0.01  # reading thousands of peers takes a while
_CHECK = "Check that the node runs, and that UDP port {port} (--wireguard-port) is open between nodes."
_TEXTS = {
    PeerState.NO_KEY: "is impossible, so {outcome}: there is no usable key. Run the agent there with "
    "--encryption prefer or require.",
    PeerState.NO_HANDSHAKE: "has had no handshake, so {outcome}. " + _CHECK,
    PeerState.STALE: "has a stale handshake, so {outcome}. " + _CHECK,
}


@dataclass(eq=False)
class EncryptionFollower:
    """Does for encryption what no event of the kernel or the cluster prompts.

    `publish` is None if the objects come from files, into which the operator must copy the key.
    """

    loop: Loop
    encryption: Encryption
    peers: PeerPaths
    publish: Callable[[NodeAnnotations], None] | None
    problems: Problems
    _on_damage: Callable[[], None] = field(default=lambda: None, init=False)
    _next_reading: float = field(default=0.0, init=False)

    def follow(self, on_damage: Callable[[], None]) -> None:
        """Publish the key, now that the datapath is ready for what peers will send. Then keep watching."""
        self._on_damage, config = on_damage, self.encryption.config
        wanted = annotations_for(config.key if config else None)
        if self.publish:
            self.publish(wanted)
        elif config and config.own.wireguard != config.key:
            self.problems.set(self, _request_for(wanted))
        else:
            self.problems.clear(self)
        self._report()
        if config:
            self.loop.after(_PERIOD_SECONDS, self._watch)

    def _watch(self) -> None:
        if self.encryption.config is None:
            return
        self.loop.after(_PERIOD_SECONDS, self._watch)
        is_intact = self.encryption.is_guard_intact()
        if time.monotonic() >= self._next_reading:
            started = time.thread_time()
            is_intact &= self.peers.follow_handshakes()
            self._report()
            self._next_reading = time.monotonic() + (time.thread_time() - started) / _SHARE_OF_A_CORE
        if not is_intact:
            self._on_damage()

    def _report(self) -> None:
        """Set one problem for each kind of fault, since one cause may hit thousands of peers."""
        config, faults = self.encryption.config, self.encryption.faults()
        is_required = bool(config and config.is_required)
        outcome = "no pod's traffic passes" if is_required else "pods' traffic is not encrypted"
        port = config.link.port if config and config.link else None
        for state, text in _TEXTS.items():
            names = [name for name, fault in faults.items() if fault is state]
            line = f"{PEER_FAULT_START}{some_nodes(names)} {text.format(outcome=outcome, port=port)}"
            self.problems.set(state, *([line] if names else []))


def _request_for(wanted: NodeAnnotations) -> str:
    annotations = msgspec.to_builtins(wanted)
    if wanted.public_key is None:
        return f"this Node's manifest has a key that is not in use: remove {', '.join(annotations)}"
    text = msgspec.json.encode(annotations).decode()
    return f"other nodes cannot know this node's key: give its Node's manifest the annotations {text}"
