"""The built image and the shipped manifests, from installing to uninstalling. The order matters."""

import os
import time
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from types import SimpleNamespace

import pytest

from control.lab.host import LabError
from control.lab.traffic import EchoServer, ask
from tests.cluster.cluster import DIST, IMAGE_ARCHIVE, is_ready, name_of, until
from tests.node import kernel
from tests.node.steady import steady_traffic

WORKLOADS = Path(__file__).with_name("workloads.yaml")
AGENTS = "app.kubernetes.io/name=dataplane-agent"
DAEMON_SET = ("--namespace=kube-system", "daemonset/dataplane-agent")
SERVICE = {4: "10.96.0.80", 6: "fd00:10:96::80"}
STEADY = {"dialled": ("tcp", "udp"), "longest": 900, "pause": 0.1}
ECHO_PORT, HOST_PORT, NODE_PORT, METRICS_PORT, HEALTHZ_PORT = 8080, 8000, 30080, 19249, 10256


def http_get(host, address, port, path="/"):
    with host.entered(), closing(HTTPConnection(address, port, timeout=10)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        assert response.status == 200
        return response.read().decode().strip()


def traces_on(node):
    """All that an agent could leave. Iptables' tables and the CNI's folders are the kubelet's."""
    folders = ("/etc/cni/net.d", "/opt/cni/bin", "/sys/fs/bpf")
    return {
        "links": kernel.link_names(node),
        "addresses": node.run("ip", "-o", "address", "show", "scope", "global"),
        "routes": kernel.routes(node),
        "neighbours": kernel.neighbours(node),
        "qdiscs": node.run("tc", "qdisc"),
        "tables": [table for table in kernel.tables(node) if "dataplane" in table],
        "sysctls": {name: value for name, value in kernel.sysctls(node).items() if "/conf/" in name},
        "files": [path for top in folders for path in node.path(top).glob("*") if path.suffix != ".debug"],
        "state": node.path("/run/dataplane").exists(),
    }


def wait_until_healthy(cluster, agent, backend):
    def check():
        status = cluster.dpctl(agent, "status")
        assert (status["backend"], status["ready"], status["problems"]) == (backend, True, [])
        return True

    until(check, f"{name_of(agent)} to be healthy")


def start_up_seconds(cluster, agent):
    """From the birth of the container's first process to the conflist."""
    ticks = int(cluster.exec(agent, "cat", "/proc/1/stat").rpartition(")")[2].split()[19])
    born = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")
    return cluster.node_of(agent).path("/etc/cni/net.d/10-dataplane.conflist").stat().st_mtime - born


@pytest.fixture(scope="module")
def untouched(cluster):
    return [traces_on(node) for node in cluster.nodes]


@pytest.fixture(scope="module")
def workloads(cluster):
    cluster.kubectl("apply", "--filename", WORKLOADS)
    cluster.ready_pods("app=coredns", 1)
    web, (client,) = cluster.ready_pods("app=web", 2), cluster.ready_pods("app=client", 1)
    return SimpleNamespace(web=web, client=client)


@contextmanager
def echoing(cluster, workloads):
    """Yields every kind of path, once each works. A socket left open would keep a pod's namespace alive."""
    client, servers = cluster.network_of(workloads.client), [cluster.network_of(pod) for pod in workloads.web]
    paths = []
    for family in (4, 6):
        paths += [(client, server.address(family), ECHO_PORT) for server in servers]
        paths += [(host, SERVICE[family], ECHO_PORT) for host in (client, *cluster.nodes)]
        paths += [(cluster.outside, node.address(family), NODE_PORT) for node in cluster.nodes]
        paths += [(host, cluster.internet[family], ECHO_PORT) for host in (client, servers[1])]
    with ExitStack() as stack:
        for host in (*servers, cluster.outside):
            stack.enter_context(EchoServer(host, ECHO_PORT))
        for path in paths:
            until(lambda path=path: ask(*path), f"an answer on {path}")
        yield paths


def test_the_image_is_small():
    assert IMAGE_ARCHIVE.stat().st_size <= 130_000_000


def test_one_apply_turns_the_nodes_ready(cluster, untouched, capsys):
    def nodes():
        return cluster.get("/api/v1/nodes")["items"]

    cluster.nodes[1].exec("mount", "-t", "bpf", "bpf", "/sys/fs/bpf")  # n1 has none
    until(lambda: len(nodes()) == 2, "the kubelets to register")
    assert not any(map(is_ready, nodes()))
    # As in a migration. It also keeps the two from compiling at once, for the figure below.
    cluster.kubectl("label", "node", "n2", "dataplane-agent=disabled")
    cluster.kubectl("apply", "--filename", DIST / "dataplane-agent.yaml")
    cluster.ready_pods(AGENTS, 1)
    cluster.kubectl("label", "node", "n2", "dataplane-agent-")
    agents = cluster.ready_pods(AGENTS, 2)
    until(lambda: all(map(is_ready, nodes())), "the nodes to be ready")
    for agent, node in zip(agents, cluster.nodes, strict=True):
        assert "ebpf" in cluster.exec(agent, "dpctl", "status")
        wait_until_healthy(cluster, agent, "ebpf")
        assert node.exec("findmnt", "--noheadings", "--output=FSTYPE", "/sys/fs/bpf").split() == ["bpf"]
        assert node.path("/sys/fs/bpf/dataplane/programs").is_dir()
        assert "dataplane_ready 1" in http_get(cluster.outside, node.address(4), METRICS_PORT, "/metrics")
        seconds = start_up_seconds(cluster, agent)
        with capsys.disabled():
            print(f"\n{node.name} served pods {seconds:.1f} s after its container started")


def test_a_pod_reaches_a_service_by_its_name(cluster, workloads):
    def answers():
        fetch = "for _ in $(busybox seq 30); do busybox wget -qO- http://web.default.svc.cluster.local; done"
        return set(cluster.exec(workloads.client, "busybox", "sh", "-ec", fetch).split())

    until(lambda: answers() == set(map(name_of, workloads.web)), "both pods to answer")


def test_host_ports_lead_to_each_nodes_own_pod(cluster, workloads):
    for node, pod in zip(cluster.nodes, workloads.web, strict=True):
        for address in node.addresses.values():
            assert http_get(cluster.outside, address, HOST_PORT) == name_of(pod)
        assert http_get(node, "127.0.0.1", HOST_PORT) == name_of(pod)


def test_a_network_policy_admits_only_whom_it_names(cluster, workloads):
    client, (stranger, server) = cluster.network_of(workloads.client), map(cluster.network_of, workloads.web)
    policy = {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"name": "only-the-client", "namespace": "default"},
        "spec": {
            "podSelector": {"matchLabels": {"app": "web"}},
            "ingress": [{"from": [{"podSelector": {"matchLabels": {"app": "client"}}}]}],
        },
    }

    def is_dropped(address):
        try:
            return not ask(stranger, address, ECHO_PORT)
        except TimeoutError:
            return True

    with EchoServer(server, ECHO_PORT):
        cluster.control_plane.apply(policy)
        for address in server.addresses.values():
            until(partial(is_dropped, address), "the policy to take effect")
            assert ask(client, address, ECHO_PORT, timeout=10).server == server.name
        agent = cluster.ready_pods(AGENTS, 2)[1]
        dropped = ("dpctl", "flows", "--verdict=dropped", "-o", "json")
        until(lambda: "only-the-client" in cluster.exec(agent, *dropped), "a record that names the policy")
        cluster.control_plane.delete(policy)
        for address in server.addresses.values():
            until(partial(ask, stranger, address, ECHO_PORT), "the policy to be lifted")


def test_the_doctor_works_in_the_pod(cluster, workloads):
    agent = cluster.ready_pods(AGENTS, 2)[0]
    until(lambda: cluster.exec(agent, "dpctl", "doctor"), "the doctor to find nothing")
    assert cluster.exec(agent, "sh", "-c", "cd /tmp && dpctl dump >&2 && ls").strip().endswith(".tar.gz")


def test_deleting_an_agent_and_rolling_them_all_cost_no_traffic(cluster, workloads):
    with echoing(cluster, workloads) as paths, steady_traffic(paths, **STEADY):
        deleted = cluster.ready_pods(AGENTS, 2)[0]
        cluster.kubectl("delete", "pod", "--namespace=kube-system", name_of(deleted))
        old = set(map(name_of, cluster.ready_pods(AGENTS, 2)))

        # Another capacity means new programs and a new flow table, as a release may bring.
        cluster.kubectl("set", "env", *DAEMON_SET, "--containers=agent", "DATAPLANE_MAX_FLOWS=50000")
        cluster.kubectl("rollout", "status", *DAEMON_SET)
        new = cluster.ready_pods(AGENTS, 2)
    assert old.isdisjoint(map(name_of, new))
    for agent, node in zip(new, cluster.nodes, strict=True):
        assert agent["status"]["containerStatuses"][0]["restartCount"] == 0
        until(
            lambda node=node: http_get(cluster.outside, node.address(4), HEALTHZ_PORT, "/healthz"), "/healthz"
        )


def test_a_release_that_never_gets_ready_stays_on_one_node_and_can_be_undone(cluster, workloads):
    good = {name_of(pod): pod for pod in cluster.ready_pods(AGENTS, 2)}

    def probe(pod):
        return cluster.exec(pod, "probe", "/run/pod/probe.sock", "/readyz")

    with echoing(cluster, workloads) as paths, steady_traffic(paths, **STEADY):
        lost = "DATAPLANE_API_SERVER=https://127.0.0.1:1"
        cluster.kubectl("set", "env", *DAEMON_SET, "--containers=agent", lost)
        (bad,) = until(lambda: [pod for pod in cluster.pods(AGENTS) if name_of(pod) not in good], "a new pod")
        until(lambda: "Connection refused" in cluster.log(bad), "the new agent to try")
        (standby,) = (
            pod for pod in cluster.pods(AGENTS, cluster.node_of(cluster.get_pod(bad))) if name_of(pod) in good
        )
        until(lambda: "standing by" in cluster.log(standby), "the old agent to stand by")
        probe(standby)
        with pytest.raises(LabError, match="Connection refused"):
            probe(bad)
        assert len(cluster.pods(AGENTS)) == 3

        cluster.kubectl("rollout", "undo", *DAEMON_SET)
        assert list(map(name_of, cluster.ready_pods(AGENTS, 2))) == list(good)
        until(lambda: cluster.log(standby).count("serving pods") == 2, "the old agent to take the node back")
    for pod in workloads.web:
        now = cluster.get_pod(pod)["status"]
        assert (now["podIPs"], now["containerStatuses"][0]["restartCount"]) == (pod["status"]["podIPs"], 0)


@pytest.mark.parametrize("backend", ["netlink", "ebpf"])
def test_the_image_and_its_capabilities_suffice_to_change_backend(cluster, workloads, backend):
    cluster.kubectl("set", "env", *DAEMON_SET, "--containers=agent", f"DATAPLANE_BACKEND={backend}")
    cluster.kubectl("rollout", "status", *DAEMON_SET)
    for agent in cluster.ready_pods(AGENTS, 2):
        wait_until_healthy(cluster, agent, backend)
    with echoing(cluster, workloads) as paths:
        for path in paths:
            ask(*path, timeout=10)


def test_uninstalling_cleans_one_node_and_then_all(cluster, workloads, untouched):
    uninstallers = "app.kubernetes.io/name=dataplane-uninstall"
    n1, n2 = cluster.nodes
    cluster.kubectl("apply", "--filename", DIST / "uninstall.yaml")
    cluster.kubectl("label", "node", n1.name, "dataplane-agent=disabled")
    until(
        lambda: any("drain the node first" in cluster.log(pod) for pod in cluster.pods(uninstallers)),
        "a refusal, while pods remain",
    )
    cluster.kubectl("drain", n1.name, "--ignore-daemonsets", "--force")
    cluster.ready_pods(uninstallers, 1)
    assert traces_on(n1) == untouched[0]
    assert cluster.dpctl(*cluster.ready_pods(AGENTS, 1), "status")["ready"]

    cluster.kubectl("drain", n2.name, "--ignore-daemonsets", "--force")
    cluster.kubectl("label", "nodes", "--all", "--overwrite", "dataplane-agent=disabled")
    cluster.ready_pods(uninstallers, 2)
    for manifest in ("uninstall.yaml", "dataplane-agent.yaml"):
        cluster.kubectl("delete", "--filename", DIST / manifest)
    assert [traces_on(node) for node in cluster.nodes] == untouched
