"""A real Prometheus on a lab host, and reading an agent's /metrics directly."""

import json
import subprocess
from contextlib import contextmanager
from urllib.parse import urlencode

from prometheus_client.parser import text_string_to_metric_families

from control.lab.traffic import eventually
from tests.harness.agents import http_get
from tests.harness.checkout import CHECKOUT
from tests.harness.lab import binaries
from tests.harness.prerequisites import require

MONITORING = CHECKOUT / "deploy/chart/monitoring"
METRICS_PORT = 19249

_PORT = 9090


def fetch(host, port, path):
    status, body = http_get(host, path, port)
    assert status == 200, body
    return body


def samples(node, name, **labels):
    families = text_string_to_metric_families(fetch(node, METRICS_PORT, "/metrics"))
    return select(families, name, **labels)


def select(families, name, **labels):
    return [
        sample
        for family in families
        for sample in family.samples
        if sample.name == f"dataplane_{name}" and labels.items() <= sample.labels.items()
    ]


def total(found):
    return sum(sample.value for sample in found)


@contextmanager
def running_prometheus(host, nodes, folder):
    """Yields a function from PromQL to the values that it gives now."""
    require(program := binaries.find("prometheus"), "prometheus; scripts/install-prometheus gets it")
    targets = [f"{node.address(4)}:{METRICS_PORT}" for node in nodes]
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(MONITORING / "alerts.yaml")],
        "scrape_configs": [{"job_name": "dataplane-agent", "static_configs": [{"targets": targets}]}],
    }
    (folder / "config.json").write_text(json.dumps(config))
    flags = [
        "--config.file=config.json",
        "--storage.tsdb.path=data",
        f"--web.listen-address=127.0.0.1:{_PORT}",
    ]
    with host.entered():
        server = subprocess.Popen([program, *flags, "--log.level=error"], cwd=folder)

    def evaluate(query):
        answer = json.loads(fetch(host, _PORT, "/api/v1/query?" + urlencode({"query": query})))
        return [float(series["value"][1]) for series in answer["data"]["result"]]

    try:
        eventually(lambda: evaluate("up") == [1] * len(nodes), 60)
        yield evaluate
    finally:
        server.kill()
        server.wait()
