"""The policy table as the eBPF backend uses it, beside another proxy."""

import socket
from contextlib import closing
from functools import partial

import pytest

from control.lab.traffic import eventually
from dataplane.ebpf.policy.stack import StackPolicy
from dataplane.kernel.netfilter import nflog
from dataplane.limits import Limits
from dataplane.observation import Histogram, Totals
from dataplane.policy_state import Subject
from tests.harness.flow_records import decoded
from tests.harness.nftables.hosts import FAR, local_node
from tests.harness.nftables.rules import CLOSED, changes

pytestmark = pytest.mark.long

NOTHING = Totals({}, {}, Histogram([], 0), Histogram([], 0))


def test_logged_and_lost_denials_add_up_when_the_socket_overflows(hosts, problems, monkeypatch):
    hosts.restart().observer.stop()  # it would hold the nflog group
    monkeypatch.setattr(nflog, "listen", partial(nflog.listen, buffer_size=1 << 14))
    ports = range(1, 201)
    with closing(StackPolicy(local_node(), problems, Limits())) as policy:
        policy.update(changes({"dpv0": Subject(egress=CLOSED)}))
        with hosts.pod.socket(4, socket.SOCK_DGRAM) as sender:
            for port in ports:
                sender.sendto(b"", (FAR[4], port))
        eventually(lambda: policy.add_to(NOTHING).drops.get("policy_denied") == len(ports))
        lost = policy.add_to(NOTHING).lost["buffer_full"]
        assert lost > 0 and len(decoded(policy.take_records())) + lost == len(ports)
