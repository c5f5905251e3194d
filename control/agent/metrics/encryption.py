"""The metrics of encryption between nodes."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from dataplane.node.encryption.encryption import Encryption
from dataplane.node.encryption.sessions import PeerState

# Every node has every other as a peer, so a series for each would grow with the square of the cluster.
_MOST_NAMED_PEERS = 20


def encryption_metrics(encryption: Encryption) -> Iterator[Metric]:
    counts = Counter(encryption.states().values())
    peers = GaugeMetricFamily(
        "dataplane_encryption_peers", "Other nodes, by the state of encryption with them.", labels=["state"]
    )
    for state in PeerState if encryption.config else ():
        peers.add_metric([state.value], counts[state])
    yield peers
    faults = GaugeMetricFamily(
        "dataplane_encryption_peer_fault",
        f"1 for each of the first {_MOST_NAMED_PEERS} other nodes with which encryption fails.",
        labels=["peer", "state"],
    )
    for name, state in sorted(encryption.faults().items())[:_MOST_NAMED_PEERS]:
        faults.add_metric([name, state.value], 1)
    yield faults
