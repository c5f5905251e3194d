"""The built image and the shipped manifests, from installing to uninstalling. The order matters."""

import json
import os
import sys
import time
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import pytest
from scapy.layers import inet, l2  # noqa: F401, by which scapy reads a pcap
from scapy.utils import rdpcap

from control.dpctl.plugin.api_server import ApiServer
from control.lab import objects
from control.lab.host import LabError
from control.lab.traffic import EchoServer, ask
from dataplane.errors import DataplaneError
from tests.harness import node_contents
from tests.harness.kubelet_cluster import DIST, IMAGE_ARCHIVE, conditions_of, is_ready, name_of, until
from tests.harness.lab import binaries
from tests.harness.lab.name_server import look_up
from tests.harness.lab.workload_image import WORKLOAD_IMAGE
from tests.harness.load_balancer import HealthCheck, all_pass, health_checked, probes_of
from tests.harness.probes import outcome
from tests.harness.steady import steady_traffic

pytestmark = pytest.mark.cluster

WORKLOADS = Path(__file__).with_name("workloads.yaml")
AGENTS = "app.kubernetes.io/name=dataplane-agent"
DAEMON_SET = ("--namespace=kube-system", "daemonset/dataplane-agent")
SERVICE = {4: "10.96.0.80", 6: "fd00:10:96::80"}
STEADY = {"dialled": ("tcp", "udp"), "longest": 900, "pause": 0.1}
ECHO_PORT, HOST_PORT, NODE_PORT, METRICS_PORT = 8080, 8000, 30080, 19249
WEB_CHECK_PORT, CLIENT_CHECK_PORT = 32701, 32702
OUR_FILES = ("/opt/cni/bin/dataplane", "/etc/cni/net.d/10-dataplane.conflist")
CALICO_IS_DOWN = {"type": "NetworkUnavailable", "status": "True", "reason": "CalicoIsDown"}
UNINITIALIZED = "node.cloudprovider.kubernetes.io/uninitialized"
# The certificate does not name this address, so the agent cannot turn to the last known endpoints either.
LOST = "DATAPLANE_API_SERVER=https://127.0.0.2:1"
OUTAGE_SECONDS = 15  # the kubelet asks the runtime for the network's status every 5 s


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
        "links": node_contents.link_names(node),
        "addresses": node.run("ip", "-o", "address", "show", "scope", "global"),
        "routes": node_contents.routes(node),
        "neighbours": node_contents.neighbours(node),
        "qdiscs": node.run("tc", "qdisc"),
        "tables": [table for table in node_contents.tables(node) if "dataplane" in table],
        "sysctls": {name: value for name, value in node_contents.sysctls(node).items() if "/conf/" in name},
        "files": [path for top in folders for path in node.path(top).glob("*") if path.suffix != ".debug"],
        "state": node.path("/run/dataplane").exists(),
    }


def give_cni_folders_away(node):
    """Kubespray's belong to the user `kube`. These are also private, read-only and sticky."""
    for folder in (node.path(file).parent for file in OUR_FILES):
        for path in (*folder.iterdir(), folder):
            os.chown(path, 1000, 1000)
            path.chmod(0o1500 if path.is_dir() else 0o500)


@contextmanager
def nodes_stay_ready(cluster):
    """The kubelet logs each bad answer of the runtime, also one too short for the Node to show."""

    def complaints():
        logs = (node.path("/var/log/kubelet.log").read_text(errors="replace") for node in cluster.nodes)
        return [line for log in logs for line in log.splitlines() if "runtime network not ready" in line]

    before = complaints()
    yield
    assert complaints() == before
    for node in cluster.nodes:
        assert is_ready(cluster.get_node(node)) and not cluster.taints(node)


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


@contextmanager
def load_balancers_content(cluster):
    """No probe may fail, nor a request to the metrics port. Yields the seconds that each probe took."""
    n1, n2 = cluster.nodes
    probes = probes_of(n1, {WEB_CHECK_PORT: 200, CLIENT_CHECK_PORT: 200})
    probes += probes_of(n2, {WEB_CHECK_PORT: 200, CLIENT_CHECK_PORT: 503})
    monitors = [HealthCheck(node.address(4), METRICS_PORT, "/livez") for node in cluster.nodes]
    until(lambda: all_pass(cluster.outside, probes + monitors), "the health checks to pass")
    with health_checked(cluster.outside, monitors), health_checked(cluster.outside, probes) as seconds:
        yield seconds
    assert max(seconds) < 5, "most clouds' load balancers would have given up"


@contextmanager
def nobody_notices(cluster, workloads):
    with (
        nodes_stay_ready(cluster),
        echoing(cluster, workloads) as paths,
        steady_traffic(paths, **STEADY),
        load_balancers_content(cluster) as seconds,
    ):
        yield seconds


def test_the_image_is_small():
    assert IMAGE_ARCHIVE.stat().st_size <= 130_000_000


def test_one_apply_turns_a_node_ready_that_another_network_has_left(cluster, untouched):
    n1, n2 = cluster.nodes
    n2.exec("mount", "-t", "bpf", "bpf", "/sys/fs/bpf")  # n1 has none
    nodes = until(lambda: [cluster.get_node(node) for node in cluster.nodes], "the kubelets to register")
    for node in nodes:
        assert node["status"]["nodeInfo"]["containerRuntimeVersion"].startswith("containerd://2.")
        assert not is_ready(node)
    for file in OUR_FILES:
        n1.path(file).parent.mkdir(parents=True, exist_ok=True)
        n1.path(file).write_text("damaged")
    give_cni_folders_away(n1)
    cluster.patch_status(n1, conditions=[CALICO_IS_DOWN])
    until(lambda: "node.kubernetes.io/network-unavailable" in cluster.taints(n1), "the condition's taint")

    # As in a migration. It also keeps the two from compiling at once, for the figure below.
    cluster.kubectl("label", "node", n2.name, "dataplane-agent=disabled")
    cluster.kubectl("apply", "--filename", DIST / "dataplane-agent.yaml")
    cluster.ready_pods(AGENTS, 1)
    until(lambda: is_ready(cluster.get_node(n1)) and not cluster.taints(n1), "the node to take pods")
    assert conditions_of(cluster.get_node(n1))["NetworkUnavailable"] == "False"


def test_a_cloud_controller_reaches_the_api_from_a_node_without_an_address(cluster):
    n2 = cluster.nodes[1]
    assert UNINITIALIZED in cluster.taints(n2)
    assert {each["type"] for each in cluster.get_node(n2)["status"].get("addresses", ())} <= {"Hostname"}
    cluster.kubectl("label", "node", n2.name, "dataplane-agent-")
    dial = "until busybox nc -w 2 $KUBERNETES_SERVICE_HOST 443 -e busybox true; do busybox sleep 1; done"
    controller = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "cloud-controller", "namespace": "default"},
        "spec": {
            "nodeName": n2.name,
            "hostNetwork": True,
            "restartPolicy": "Never",
            "tolerations": [{"operator": "Exists"}],
            "containers": [
                {"name": "main", "image": WORKLOAD_IMAGE, "command": ["busybox", "sh", "-c", dial]}
            ],
        },
    }
    cluster.control_plane.apply(controller)
    until(lambda: cluster.get_pod(controller)["status"]["phase"] == "Succeeded", "the Service `kubernetes`")
    cluster.control_plane.delete(controller)
    with pytest.raises(ConnectionRefusedError):
        http_get(cluster.outside, n2.address(4), METRICS_PORT, "/metrics")

    # What the controller then does.
    node = cluster.get_node(n2)
    del node["metadata"]["resourceVersion"]
    node["status"]["addresses"] = [{"type": "InternalIP", "address": each} for each in n2.addresses.values()]
    cluster.control_plane.request("PUT", f"/api/v1/nodes/{n2.name}/status", node)
    cluster.kubectl("taint", "node", n2.name, f"{UNINITIALIZED}-")
    until(lambda: is_ready(cluster.get_node(n2)) and not cluster.taints(n2), "the node to take pods")
    assert "NetworkUnavailable" not in conditions_of(cluster.get_node(n2))


def test_each_agent_runs_ebpf_and_serves_metrics_on_its_nodes_address(cluster, capsys):
    for agent, node in zip(cluster.ready_pods(AGENTS, 2), cluster.nodes, strict=True):
        assert agent["status"]["containerStatuses"][0]["restartCount"] == 0
        assert "ebpf" in cluster.exec(agent, "dpctl", "status")
        wait_until_healthy(cluster, agent, "ebpf")
        assert node.exec("findmnt", "--noheadings", "--output=FSTYPE", "/sys/fs/bpf").split() == ["bpf"]
        assert node.path("/sys/fs/bpf/dataplane/programs").is_dir()
        scrape = partial(http_get, cluster.outside, node.address(4), METRICS_PORT, "/metrics")
        assert "dataplane_ready 1" in until(scrape, "metrics")
        with pytest.raises(ConnectionRefusedError):
            http_get(cluster.outside, node.address(6), METRICS_PORT, "/metrics")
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
    assert cluster.exec(agent, "sh", "-c", "dpctl dump >&2 && ls /tmp/*.tar.gz").strip().endswith(".tar.gz")


@pytest.fixture(scope="module")
def viewer(cluster):
    """Runs kubectl as a user who has only the Role that the docs say to bind, with the plugin on PATH."""
    kubeconfig = cluster.kubeconfig_for("viewer")
    access = f"KUBECONFIG={kubeconfig}"
    path = f"PATH={Path(sys.executable).parent}:{os.environ['PATH']}"

    def kubectl(*arguments, seconds=120):
        return cluster.outside.run(
            "env", access, path, "timeout", str(seconds), binaries.require("kubectl"), *arguments
        )

    with pytest.raises(LabError, match="dataplane-agent-viewer"):
        kubectl("dataplane", "status")
    grant(cluster, "dataplane-agent-viewer")
    until(lambda: kubectl("dataplane", "pods"), "the rights to hold")
    kubectl.kubeconfig = kubeconfig
    return kubectl


def grant(cluster, role):
    cluster.kubectl(
        "--namespace=kube-system",
        "create",
        "rolebinding",
        role,
        f"--role={role}",
        "--serviceaccount=default:viewer",
    )


def web_connections(viewer):
    edges = json.loads(viewer("dataplane", "graph", "-n", "default", "-o", "json"))["edges"]
    ends = (
        {"namespace": "default", "workload": "Pod/client"},
        {"namespace": "default", "workload": "Deployment/web", "service": "web"},
    )
    return sum(edge["connections"] for edge in edges if (edge["source"], edge["destination"]) == ends)


def test_a_viewer_sees_the_whole_cluster_through_the_api_server(cluster, workloads, viewer, capsys):
    began = time.monotonic()
    assert "2 of 2 ready" in viewer("dataplane", "status")
    with capsys.disabled():
        print(f"\n`kubectl dataplane status` took {time.monotonic() - began:.1f} s")
    assert "No faults found on 2 nodes" in viewer("dataplane", "doctor")
    flows = map(
        json.loads,
        viewer("dataplane", "flows", "--service=web", "--workload=deploy/web", "-o", "json").splitlines(),
    )
    assert {tuple(flow["nodes"]) for flow in flows if flow["source"].get("pod") == "client"} == {
        ("n1",),
        ("n1", "n2"),
    }
    assert web_connections(viewer) >= 30

    found = json.loads(
        viewer("dataplane", "trace", "-n", "default", "client", "web.default.svc:http", "-o", "json")
    )
    assert (found["verdict"], found["warnings"], len(found["backends"])) == ("forwarded", [], 2)
    assert not any(step["computed"] for each in found["backends"] for step in each["steps"])
    assert "nothing listens on 8080/TCP" in viewer("dataplane", "trace", "default/client", "default/web:8080")
    with TemporaryDirectory() as folder:
        dump = json.loads(viewer("dataplane", "dump", f"{folder}/dump.tar.gz", "-o", "json"))
    assert dump["missingNodes"] == []
    for node in cluster.nodes:
        assert "failed to kill exec" not in node.path("/var/log/kubelet.log").read_text(errors="replace")


def test_a_viewer_can_run_nothing_else_and_captures_only_with_the_second_role(cluster, workloads, viewer):
    agent, (coredns,) = cluster.ready_pods(AGENTS, 2)[0], cluster.ready_pods("app=coredns", 1)
    for pod, *command in [
        (agent, "sh", "-c", "id"),
        (agent, "dpctl", "dns", "flush"),
        (agent, "dpctl", "relay", "-h"),
        (coredns, "dpctl", "relay"),
    ]:
        with cluster.outside.entered(), pytest.raises(DataplaneError, match="may only run `dpctl relay`"):
            container = pod["spec"]["containers"][0]["name"]
            ApiServer(viewer.kubeconfig, None, 30).execute("kube-system", name_of(pod), container, command)
    with TemporaryDirectory() as folder:
        # The kubelet probes this port every two seconds.
        capture = (
            "dataplane",
            "capture",
            f"default/{name_of(workloads.web[1])}",
            "--port=80",
            "--count=6",
            f"-w{folder}/web.pcap",
        )
        with pytest.raises(LabError, match="capturing packets takes the Role"):
            viewer(*capture)
        grant(cluster, "dataplane-agent-capture")
        until(lambda: viewer(*capture) == "", "a capture")
        assert {packet.sport == 80 for packet in rdpcap(f"{folder}/web.pcap")} == {True, False}

    # A stream that the user abandons leaves no process in the pod.
    with pytest.raises(LabError, match="exited with 124"):
        viewer("dataplane", "flows", "--follow", seconds=5)
    listing = ("sh", "-c", "cat /proc/[0-9]*/cmdline 2>/dev/null || true")
    until(lambda: "relay" not in cluster.exec(agent, *listing), "the relays to end")


def test_a_namespace_goes_from_open_to_default_deny_under_traffic(cluster, workloads, viewer, tmp_path):
    """The walk of docs/guide/default-deny.md."""

    def impact():
        denials = json.loads(viewer("dataplane", "policy", "impact", "-n", "shop", "-o", "json"))["denials"]
        return {
            (each["source"].get("workload"), each["destination"].get("workload"), each["port"])
            for each in denials
        }

    def is_dropped(client, address):
        return outcome(client, address, ECHO_PORT, timeout=1) == "dropped"

    def has_backends_everywhere():
        ports = json.loads(viewer("dataplane", "services", "-n", "shop", "-o", "json"))
        return ports and all(port["backends"] and len(port["nodes"]) == 2 for port in ports)

    def fetch():
        return cluster.exec(cart_pod, "busybox", "wget", "-qO-", "http://db.shop.svc.cluster.local:8000")

    cluster.control_plane.apply(
        objects.definition("clusternetworkpolicies", objects.cluster_policy("x", "Admin", 1))
    )
    cluster.kubectl("apply", "--filename", WORKLOADS.with_name("shop.yaml"))
    cluster.kubectl(
        "create",
        "rolebinding",
        "view",
        "-n",
        "shop",
        "--clusterrole=cluster-admin",
        "--serviceaccount=default:viewer",
    )
    (cart_pod,), (db_pod,) = (cluster.ready_pods(f"part={part}", 1) for part in ("cart", "db"))
    cart, db, stranger = map(cluster.network_of, (cart_pod, db_pod, workloads.client))
    # A connection that came too early would be rejected, and the suggestion would rightly say so.
    until(has_backends_everywhere, "the Service to work")
    fetch()
    paths = [(cart, address, 5432) for address in ("10.96.0.81", "fd00:10:96::81")]
    for family in (4, 6):
        paths += [(cart, *look_up(cart, "api.example.test", family, server="10.96.0.10"), ECHO_PORT)]
        paths += [(cluster.outside, cluster.nodes[0].address(family), 30090)]
    with EchoServer(db, ECHO_PORT), EchoServer(cluster.outside, ECHO_PORT), steady_traffic(paths, **STEADY):
        (file := tmp_path / "shop.yaml").write_text(
            text := viewer("dataplane", "policy", "suggest", "-n", "shop")
        )
        assert "Nothing was missed" in text and "release" not in text and "api.example.test" in text, text
        assert not any(f"{address}/" in text for address in cluster.internet.values()), text
        cluster.kubectl("apply", "--filename", file)
        until(
            lambda: "default-deny" in viewer("dataplane", "policies", "-n", "shop"), "the agents to have them"
        )
        assert (fetch().strip(), impact()) == ("db", set())
        assert not is_dropped(stranger, db.address(4))
        until(
            lambda: impact() == {("Pod/client", "Deployment/db", ECHO_PORT)}, "the audit to show the stranger"
        )

        cluster.kubectl("annotate", "--filename", file, "dataplane-agent/mode-")
        for family in (4, 6):
            until(partial(is_dropped, stranger, db.address(family)), "the stranger to be denied")
            until(partial(is_dropped, db, cluster.internet[family]), "the database to be closed in")
            assert is_dropped(cart, cluster.outside.address(family))
        assert (fetch().strip(), impact()) == ("db", set())
    cluster.kubectl("delete", "--filename", file)
    cluster.kubectl("delete", "deployments,services", "--all", "-n", "shop")
    until(lambda: not cluster.pods("part"), "the shop's pods to go")


def test_a_node_stays_ready_and_restarts_containers_while_its_agent_is_away(cluster, workloads):
    n1 = cluster.nodes[0]

    def container():
        return cluster.get_pod(workloads.client)["status"]["containerStatuses"][0]

    with nodes_stay_ready(cluster):
        cluster.kubectl("label", "node", n1.name, "dataplane-agent=disabled")
        cluster.ready_pods(AGENTS, 1)
        time.sleep(OUTAGE_SECONDS)
        n1.kill_container(container()["containerID"])
        until(lambda: container()["restartCount"] == 1 and container()["ready"], "the container to restart")
        page = cluster.exec(workloads.client, "busybox", "wget", "-qO-", f"http://{SERVICE[4]}")
        assert page.strip() in map(name_of, workloads.web)

        # It returns to a node that cannot reach the API server, and so has only the last known state.
        cluster.patch_status(n1, conditions=[CALICO_IS_DOWN])
        cluster.kubectl(
            "patch", *DAEMON_SET, "--type=merge", '--patch={"spec":{"updateStrategy":{"type":"OnDelete"}}}'
        )
        cluster.kubectl("set", "env", *DAEMON_SET, "--containers=agent", LOST)
        cluster.kubectl("label", "node", n1.name, "dataplane-agent-")
        (agent,) = until(lambda: cluster.pods(AGENTS, n1), "a new pod")
        until(lambda: "Connection refused" in cluster.log(agent), "the new agent to try")
        time.sleep(OUTAGE_SECONDS)
        assert "dataplane_ready 0" in http_get(cluster.outside, n1.address(4), METRICS_PORT, "/metrics")
        assert conditions_of(cluster.get_node(n1))["NetworkUnavailable"] == "True"

        cluster.kubectl("set", "env", *DAEMON_SET, "--containers=agent", "DATAPLANE_API_SERVER-")
        cluster.kubectl("apply", "--filename", DIST / "dataplane-agent.yaml")
        cluster.kubectl("rollout", "status", *DAEMON_SET)
        cluster.ready_pods(AGENTS, 2)
        until(lambda: not cluster.taints(n1), "the condition to be cleared")


def test_deleting_an_agent_and_rolling_them_all_cost_no_traffic_and_no_probe(
    cluster, workloads, viewer, capsys
):
    on_the_map = web_connections(viewer)
    with nobody_notices(cluster, workloads) as seconds:
        deleted = cluster.ready_pods(AGENTS, 2)[0]
        cluster.kubectl("delete", "pod", "--namespace=kube-system", name_of(deleted))
        old = set(map(name_of, cluster.ready_pods(AGENTS, 2)))

        # Another capacity means new programs and a new flow table, as a release may bring.
        cluster.kubectl("set", "env", *DAEMON_SET, "--containers=agent", "DATAPLANE_MAX_FLOWS=50000")
        cluster.kubectl("rollout", "status", *DAEMON_SET)
        new = cluster.ready_pods(AGENTS, 2)
    assert old.isdisjoint(map(name_of, new))
    assert web_connections(viewer) > on_the_map > 0
    assert [agent["status"]["containerStatuses"][0]["restartCount"] for agent in new] == [0, 0]
    with capsys.disabled():
        print(f"\nthe slowest of {len(seconds)} health checks took {max(seconds):.2f} s")


def test_a_release_that_never_gets_ready_stays_on_one_node_and_can_be_undone(cluster, workloads):
    good = {name_of(pod): pod for pod in cluster.ready_pods(AGENTS, 2)}

    def probe(pod):
        return cluster.exec(pod, "probe", "/run/pod/probe.sock", "/readyz")

    with nobody_notices(cluster, workloads):
        cluster.kubectl("set", "env", *DAEMON_SET, "--containers=agent", LOST)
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
    with load_balancers_content(cluster):
        cluster.kubectl("set", "env", *DAEMON_SET, "--containers=agent", f"DATAPLANE_BACKEND={backend}")
        cluster.kubectl("rollout", "status", *DAEMON_SET)
        agents = cluster.ready_pods(AGENTS, 2)
    for agent in agents:
        wait_until_healthy(cluster, agent, backend)
    with echoing(cluster, workloads) as paths:
        for path in paths:
            ask(*path, timeout=10)


def test_uninstalling_cleans_one_node_and_then_all(cluster, workloads, untouched):
    uninstallers = "app.kubernetes.io/name=dataplane-uninstall"
    n1, n2 = cluster.nodes
    give_cni_folders_away(n1)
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
