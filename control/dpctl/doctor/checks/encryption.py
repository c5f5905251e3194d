"""Checks that WireGuard works with each peer, and tells a blocked port from a node that is down."""

from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from control.dpctl.doctor.checks.peers import SAMPLE
from control.dpctl.doctor.context import CheckContext
from control.dpctl.doctor.echo import SMALL, largest_answered
from control.dpctl.doctor.findings import Finding
from control.snapshot import NodeSnapshot
from dataplane.node.encryption.sessions import PeerState
from dataplane.problems import some_of

_SILENT = (PeerState.NO_HANDSHAKE.value, PeerState.STALE.value)


def check_encryption(context: CheckContext) -> Iterator[Finding]:
    peers = context.desired.peers
    keyless = [
        n for n, peer in peers.items() if peer.encryption == PeerState.NO_KEY.value and peer.is_encrypted
    ]
    if keyless:
        yield Finding(
            f"encryption is required, and these Nodes publish no usable key: {some_of(keyless)}",
            "Run their agents with --encryption prefer or require, on a kernel that has WireGuard.",
        )
    silent = sorted(name for name, peer in peers.items() if peer.encryption in _SILENT)
    if len(silent) > SAMPLE:
        context.notes.append(f"examined {SAMPLE} of {len(silent)} peers without a working handshake")
    with ThreadPoolExecutor(SAMPLE) as pool:
        causes = pool.map(_cause, (peers[name] for name in silent[:SAMPLE]))
    names_by_cause = defaultdict(list)
    for name, cause in zip(silent, causes, strict=False):
        names_by_cause[cause].append(f"{name} ({_handshake(peers[name])})")
    for (problem, remedy), names in names_by_cause.items():
        yield Finding(f"{problem}: {some_of(names)}", remedy)


def _handshake(peer: NodeSnapshot) -> str:
    seconds = peer.handshake_seconds
    return "no handshake" if seconds is None else f"a stale handshake, {seconds:.0f} s old"


def _cause(peer: NodeSnapshot) -> tuple[str, str]:
    if not any(largest_answered(address, SMALL) for address in peer.ips):
        return (
            "these Nodes answer neither WireGuard nor an echo",
            f"Check that they are up, and that UDP port {peer.wireguard_port} is open between nodes.",
        )
    return (
        f"these Nodes answer an echo, but WireGuard's UDP port {peer.wireguard_port} seems blocked",
        "Open that port between nodes, in both directions. If it is open, check that their agents run: "
        "a node that does not know this one's key ignores it.",
    )
