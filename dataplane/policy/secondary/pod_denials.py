"""Reads records and counts of what a pod's table has denied, in the calling thread's namespace."""

import struct
import time
from collections import Counter
from itertools import product

from dataplane.addresses import PREFIX_BY_SIZE
from dataplane.drops.counters import denials_among
from dataplane.drops.rules import DROP_MEMORY_SECONDS
from dataplane.kernel.netfilter import readback
from dataplane.observation import CLIENTS, DROP_REASONS, OUTCOMES, RECORD, Record
from dataplane.policy.chains import EGRESS, POLICY_DENIED, SIDES
from dataplane.policy.secondary.pod_rules import denial_set_name
from dataplane.policy.spec import TABLE_NAME

_KEYS = {version: struct.Struct(f"!{size}s{size}sB3xH2xH2x") for version, size in ((4, 4), (6, 16))}
_MEMORY = DROP_MEMORY_SECONDS * 10**9


class PodDenials:
    """Follows the denials of one table, from its creation on."""

    def __init__(self, audit: bool) -> None:
        self._audit = audit
        self.audited_rules: set[int] = set()
        self._counts = Counter[str]()
        self._reported: dict[tuple[str, bytes], int] = {}  # by set and key, when the element was added

    def take(self) -> tuple[bytes, Counter[str]]:
        """Returns what is new since the last call: records, and packets by counter."""
        counts = Counter(readback.counters(TABLE_NAME))
        growth, self._counts = counts - self._counts, counts
        records = []
        for rule_id, side, version in product(denials_among(growth), SIDES, _KEYS):
            for element in readback.elements_of(name := denial_set_name(side, version, rule_id), TABLE_NAME):
                added_at = time.monotonic_ns() + element.milliseconds_left * 1_000_000 - _MEMORY
                # A connection that is still denied when its element has expired gets another.
                if added_at > self._reported.get((name, element.key), -_MEMORY) + _MEMORY // 2:
                    self._reported[name, element.key] = added_at
                    records.append(self._record(element, added_at, rule_id, side, version))
        oldest = time.monotonic_ns() - 2 * _MEMORY
        self._reported = {
            element: added_at for element, added_at in self._reported.items() if added_at > oldest
        }
        return b"".join(records), growth

    def _record(
        self, element: readback.SetElement, added_at: int, rule_id: int, side: str, version: int
    ) -> bytes:
        client, server, protocol, client_port, server_port = _KEYS[version].unpack(element.key)
        prefix, (packets, size) = PREFIX_BY_SIZE[len(client)], element.counted()
        record = Record(
            started=added_at,
            ended=added_at,
            sent_packets=packets,
            sent_bytes=size,
            received_packets=0,
            received_bytes=0,
            source=prefix + client,
            destination=prefix + server,
            backend=b"",
            translated_source=b"",
            source_port=client_port,
            destination_port=server_port,
            backend_port=0,
            translated_source_port=0,
            protocol=protocol,
            client=CLIENTS.index("local" if side == EGRESS else "outside"),
            outcome=OUTCOMES.index("audited" if self._audit or rule_id in self.audited_rules else "dropped"),
            end_reason=0,
            drop_reason=DROP_REASONS.index(POLICY_DENIED),
            flags=0,
            retransmits=0,
            handshake_microseconds=0,
            rule=rule_id,
        )
        return RECORD.pack(*record)
