"""Records and counts of what a pod's table has denied. It reads in the calling thread's namespace."""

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
from dataplane.policy.secondary.pod_rules import notes_name
from dataplane.policy.spec import TABLE_NAME

_KEYS = {version: struct.Struct(f"!{size}s{size}sB3xH2xH2x") for version, size in ((4, 4), (6, 16))}
_MEMORY = DROP_MEMORY_SECONDS * 10**9


class PodDenials:
    """For one table, from its creation on."""

    def __init__(self, audit: bool) -> None:
        self._outcome = OUTCOMES.index("audited" if audit else "dropped")
        self._counts = Counter[str]()
        self._told: dict[tuple[str, bytes], int] = {}  # when each note was made

    def take(self) -> tuple[bytes, Counter[str]]:
        """What is new since the last call: records, and packets by counter."""
        counts = Counter(readback.counters(TABLE_NAME))
        growth, self._counts = counts - self._counts, counts
        records = []
        for rule_id, side, version in product(denials_among(growth), SIDES, _KEYS):
            for note in readback.elements_of(name := notes_name(side, version, rule_id), TABLE_NAME):
                made = time.monotonic_ns() + note.milliseconds_left * 1_000_000 - _MEMORY
                # A connection that is still denied when its note has expired gets another.
                if made > self._told.get((name, note.key), -_MEMORY) + _MEMORY // 2:
                    self._told[name, note.key] = made
                    records.append(self._record(note, made, rule_id, side, version))
        oldest = time.monotonic_ns() - 2 * _MEMORY
        self._told = {note: made for note, made in self._told.items() if made > oldest}
        return b"".join(records), growth

    def _record(self, note: readback.SetElement, made: int, rule_id: int, side: str, version: int) -> bytes:
        client, server, protocol, client_port, server_port = _KEYS[version].unpack(note.key)
        prefix, (packets, size) = PREFIX_BY_SIZE[len(client)], note.counted()
        record = Record(
            started=made,
            ended=made,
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
            outcome=self._outcome,
            end_reason=0,
            drop_reason=DROP_REASONS.index(POLICY_DENIED),
            rule=rule_id,
        )
        return RECORD.pack(*record)
