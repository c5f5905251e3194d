"""Made-up raw flow records, ways to read them back, and an observer that a test feeds."""

import json
import logging
from ipaddress import ip_address

from control.agent.flows.dispatch import Flows
from control.agent.flows.formatter import Formatter
from control.agent.startup.options import parse_options
from control.model.names import Names
from dataplane.addresses import decode_address
from dataplane.limits import Limits
from dataplane.observation import CLIENTS, END_REASONS, RECORD, Record, Totals
from dataplane.problems import Problems


def packed(text):
    return ip_address(text if ":" in text else f"::ffff:{text}").packed


def record(source="10.244.1.2", destination="10.244.2.2", backend="::", translated_source="::", **fields):
    values = dict.fromkeys(Record._fields, 0) | {
        "source": packed(source),
        "destination": packed(destination),
        "backend": packed(backend),
        "translated_source": packed(translated_source),
        "source_port": 40000,
        "destination_port": 80,
        "protocol": 6,
        "client": CLIENTS.index("local"),
        "end_reason": END_REASONS.index("closed"),
    }
    return RECORD.pack(*Record(**values | fields))


def decoded(batch):
    return [Record(*fields) for fields in RECORD.iter_unpack(batch)]


def end(record, name):
    address = decode_address(getattr(record, name))
    return address and (str(address), getattr(record, f"{name}_port"))


def numbered(numbers):
    return b"".join(record(sent_packets=number) for number in numbers)


def read_lines(text):
    """The numbers of the records, and the losses by cause."""
    assert not text or text.endswith("\n")
    numbers, lost = [], {}
    for line in map(json.loads, text.splitlines()):
        if "lost" not in line:
            numbers.append(line["sent"]["packets"])
        for cause, count in line.get("lost", {}).items():
            lost[cause] = lost.get(cause, 0) + count
    return numbers, lost


class FedObserver:
    """An observer that delivers what the test gives it."""

    def __init__(self, **lost):
        self.lost, self.deliver, self.open = lost, None, b""

    def start(self, deliver):
        self.deliver = deliver

    def stop(self):
        self.deliver = None

    def open_flows(self):
        return self.open

    def totals(self):
        return Totals({}, dict(self.lost), None, None)


class FlowPipeline:
    """The agent's handling of flow records, on a FedObserver and a clock that the test sets."""

    def __init__(self, folder, *flags, **lost):
        self.now = 0
        self.names = Names("n1", Limits(), lambda: self.now)
        self.problems = Problems(logging.getLogger(__name__))
        options = parse_options(["--node-name=n1", f"--state-dir={folder}", *flags])
        self.dns_names = lambda client, address, when: None
        self.formatter = Formatter(
            "n1", self.names, lambda *asked: self.dns_names(*asked), lambda rule_id: None
        )
        self.flows, self.observer = Flows(options, self.formatter, self.problems), FedObserver(**lost)
        self.flows.observe(self.observer)
        self.deliver = self.observer.deliver
