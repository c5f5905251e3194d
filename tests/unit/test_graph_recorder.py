"""What the service map's recorder answers around a failure of its store."""

import logging
import sqlite3
import time
from types import SimpleNamespace

import pytest

from control.agent.graph.recorder import GraphRecorder
from control.agent.graph.store import GraphStore
from control.graph_edges import Edge, End
from dataplane.errors import DataplaneError
from dataplane.limits import Limits
from dataplane.observation import EdgeSums
from dataplane.problems import Problems


def test_the_first_answer_after_a_failed_write_has_the_old_and_the_new_connections(tmp_path, monkeypatch):
    def fail(*_):
        raise sqlite3.OperationalError("database or disk is full")

    sums = EdgeSums(1, *[0] * 9, last_seen=time.monotonic_ns())
    batches = [[(port, sums)] for port in (80, 443)]
    observer = SimpleNamespace(take_edges=lambda count_open: batches.pop(0), uncounted=lambda: 0)
    view = SimpleNamespace(
        options=SimpleNamespace(state_dir=tmp_path, limits=Limits(), node_name="n1"),
        backend=SimpleNamespace(observer=observer),
        has_listed_pods=True,
        local_node=True,
    )
    namer = SimpleNamespace(
        edge_of=lambda port, _: Edge(End(node="n1"), End(node="n2"), "forwarded", "TCP", port)
    )
    recorder = GraphRecorder(view, namer, lambda edges: None, Problems(logging.getLogger(__name__)))
    with monkeypatch.context() as patch:
        patch.setattr(GraphStore, "add", fail)
        for _ in range(2):
            with pytest.raises(DataplaneError, match="disk is full"):
                recorder.answer()
    assert [counts.connections for _, counts in recorder.answer().edges] == [1, 1]
