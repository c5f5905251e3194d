import pytest

from tests.harness.faults.cluster import FaultCluster
from tests.harness.faults.storm import Storm
from tests.harness.prerequisites import require_kubernetes


@pytest.fixture(scope="module")
def storm(in_sandbox, pytestconfig, tmp_path_factory):
    require_kubernetes()
    seed, seconds = pytestconfig.getoption("fault_seed"), pytestconfig.getoption("fault_seconds")
    routing = "vxlan" if seed % 2 else "auto"
    with FaultCluster(routing) as cluster, Storm(cluster.build(), seed, is_long=seconds > 0) as storm:
        storm.callback(_keep_logs, storm.nodes, tmp_path_factory.mktemp("agents"))
        yield storm.begin()


def _keep_logs(nodes, folder):
    for node in nodes:
        (folder / f"{node.name}.log").write_text(node.agent_log())
    print(f"The agents' logs are in {folder}")
