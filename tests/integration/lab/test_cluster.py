"""The lab's handling of agents and pods."""

import signal

import pytest

from control.lab import objects
from control.lab.cluster import Lab
from control.lab.host import LabError
from tests.harness.lab.api_lab import ApiLab
from tests.harness.prerequisites import require_kubernetes

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("in_sandbox")]


def test_an_agent_that_exits_early_fails_with_its_log():
    with pytest.raises(LabError, match=r"(?s)agent on n1 exited.*--mtu"), Lab(1, agent_args=["--mtu=large"]):
        pass


def test_agents_stop_and_start_and_pods_come_and_go():
    with Lab(nodes=1) as lab:
        (node,) = lab.nodes
        with pytest.raises(LabError, match="already runs"):
            node.start_agent()
        assert node.stop_agent(signal.SIGKILL) == -signal.SIGKILL
        assert not node.is_ready()
        node.start_agent()

        pod = lab.add_pod(node, "cart", namespace="shop")
        assert pod.address(4) in pod.run("ip", "address", "show", "eth0")
        assert pod.address(6) in (lab.manifests_dir / "pod_shop_cart.yaml").read_text()
        with pytest.raises(LabError, match="shop/cart exists already"):
            lab.add_pod(node, "cart", namespace="shop")

        lab.remove_pod(pod)
        assert not pod.namespace.exists()
        assert [path.name for path in lab.manifests_dir.iterdir()] == ["node_n1.yaml"]
    assert node.agent.poll() is not None


def test_a_pod_that_cannot_be_networked_leaves_nothing():
    with Lab(nodes=1, agents=False) as lab:
        with pytest.raises(LabError, match="n1 has no CNI configuration"):
            lab.add_pod(lab.nodes[0], "early")
        assert not lab.topology.namespace_for("default_early").exists()


def test_the_api_server_accepts_what_the_builders_make():
    require_kubernetes()
    with ApiLab(nodes=1, agents=False) as lab:
        node = lab.nodes[0].manifest()
        pod = objects.pod("web", "n1", ["10.244.1.2", "fd00:10:244:1::2"], namespace="shop")
        service = objects.service("web", ["fd00:10:96::80", "10.96.0.80"], [80], namespace="shop")
        endpoints = objects.endpoint_slice("web", 4, ["10.244.1.2"], [8080], namespace="shop")
        lab.apply(node, pod, service, endpoints)

        stored = lab.control_plane.get
        assert stored(node)["status"]["addresses"] == node["status"]["addresses"]
        assert stored(pod)["status"]["podIPs"] == pod["status"]["podIPs"]
        assert stored(service)["spec"]["clusterIPs"] == service["spec"]["clusterIPs"]
        assert stored(endpoints)["ports"] == endpoints["ports"]
