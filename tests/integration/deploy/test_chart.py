"""The chart, as Helm renders it and as the agent then reads it."""

import json
import os
import re
import subprocess
from importlib.metadata import version

import click
import pytest
import yaml

from control.agent.startup.handover import REPLACEMENT_SECONDS
from control.agent.startup.options import COMMAND, parse_options
from control.sources.resources import RESOURCES
from tests.harness.checkout import CHECKOUT
from tests.harness.lab import binaries
from tests.harness.lab.kubernetes import ControlPlane
from tests.harness.prerequisites import require, require_kubernetes

CHART = CHECKOUT / "deploy/chart"
VALUES = yaml.safe_load((CHART / "values.yaml").read_text())
SCHEMA = json.loads((CHART / "values.schema.json").read_text())["properties"]
# The chart gives these itself, or they make no sense in a pod.
NOT_FOR_USERS = {
    *("node-name", "kubeconfig", "api-server", "manifests", "version"),
    *("metrics-bind-address", "metrics-on-node-address"),
    *("cni-conf-dir", "cni-bin-dir", "state-dir", "bpffs-dir", "pod-dir"),
}


@pytest.fixture(autouse=True)
def helm():
    require(binaries.find("helm"), "helm")


def run_helm(*arguments, values=""):
    command = [binaries.find("helm"), *arguments, "--values=-"]
    return subprocess.run(command, input=values, capture_output=True, text=True)


def render(values=""):
    done = run_helm("template", CHART, "--kube-version=1.34.0", values=values)
    assert done.returncode == 0, done.stderr
    items = [item for item in yaml.safe_load_all(done.stdout) if item]
    return {key_of(item): item for item in items}


def key_of(item):
    """An object's kind, and its name too unless that is the agent's."""
    return f"{item['kind']} {item['metadata']['name']}".removesuffix(" dataplane-agent")


def options_of(values, monkeypatch, node_ip="192.0.2.7"):
    """With variables expanded as the kubelet does it."""
    (agent,) = render(values)["DaemonSet"]["spec"]["template"]["spec"]["containers"]
    for variable in agent["env"]:
        text = re.sub(
            r"\$\$|\$\(NODE_IP\)", lambda m: "$" if m[0] == "$$" else node_ip, variable.get("value", "n1")
        )
        monkeypatch.setenv(variable["name"], text)
    return parse_options(agent["command"][2:])


def test_the_manifest_is_the_rendered_chart():
    path = f"{binaries.find('helm').parent}:{os.environ['PATH']}"
    rendered = subprocess.check_output(
        [CHECKOUT / "scripts/render-manifest"], env=os.environ | {"PATH": path}
    )
    shipped = (CHECKOUT / "deploy/dataplane-agent.yaml").read_bytes()
    assert list(yaml.safe_load_all(shipped)) == list(yaml.safe_load_all(rendered)), "run `make manifest`"


def test_all_name_one_release():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert (
        chart["version"]
        == chart["appVersion"]
        == VALUES["image"].rpartition(":")[2]
        == version("dataplane-agent")
    )
    assert f'image: "{VALUES["image"]}"' in (CHECKOUT / "deploy/uninstall.yaml").read_text()


def test_the_role_grants_what_the_agent_watches_and_no_more():
    rules = [rule for rule in render()["ClusterRole"]["rules"] if "watch" in rule["verbs"]]
    granted = {(g, name) for rule in rules for g in rule["apiGroups"] for name in rule["resources"]}
    groups = {each: each.api_version.rpartition("/")[0] for each in RESOURCES}
    definitions = ("apiextensions.k8s.io", "customresourcedefinitions")
    assert granted == {(group, each.plural) for each, group in groups.items()} | {definitions}
    assert {name for rule in rules for name in rule.get("resourceNames", ())} == {
        f"{each.plural}.{group}" for each, group in groups.items() if each.custom
    }
    assert all(rule["verbs"] == ["list", "watch"] for rule in rules)


def test_the_manifest_has_all_of_the_chart_and_narrows_the_write_before_it_grants_it():
    shipped = list(yaml.safe_load_all((CHECKOUT / "deploy/dataplane-agent.yaml").read_text()))
    kinds = list(map(key_of, shipped))
    assert sorted(kinds) == sorted(render())
    assert kinds[:2] == ["ValidatingAdmissionPolicy", "ValidatingAdmissionPolicyBinding"]
    viewers = [kind.split()[0] for kind in kinds if kind.endswith("-viewer")]
    assert viewers == [*kinds[:2], "Role"]
    rules = shipped[kinds.index("ClusterRole")]["rules"]
    assert [rule for rule in rules if {*rule["verbs"]} - {"list", "watch"}] == [
        {"apiGroups": [""], "resources": ["nodes/status"], "verbs": ["patch"]},
        {"apiGroups": [""], "resources": ["pods"], "verbs": ["delete"]},
        {"apiGroups": [""], "resources": ["events"], "verbs": ["create"]},
    ]


def test_no_limit_and_no_grace_period_kills_the_agent():
    """The kernel charges the flow table's growth to the agent's container."""
    pod = render()["DaemonSet"]["spec"]["template"]["spec"]
    assert [list(each["resources"]) for each in pod["containers"]] == [["requests"]]
    assert pod["priorityClassName"] == "system-node-critical"
    assert pod["terminationGracePeriodSeconds"] >= REPLACEMENT_SECONDS + 5


def test_the_uninstaller_has_the_agents_privileges():
    uninstaller = yaml.safe_load((CHECKOUT / "deploy/uninstall.yaml").read_text())
    ours, agents = (
        each["spec"]["template"]["spec"]["containers"][0]["securityContext"]
        for each in (uninstaller, render()["DaemonSet"])
    )
    assert ours == agents


def test_the_role_only_lists_the_policies_of_other_networks():
    rules = [rule for rule in render()["ClusterRole"]["rules"] if rule["verbs"] == ["list"]]
    assert {group: rule["resources"] for rule in rules for group in rule["apiGroups"]} == {
        "cilium.io": ["ciliumclusterwidenetworkpolicies", "ciliumnetworkpolicies"],
        "crd.projectcalico.org": ["globalnetworkpolicies", "networkpolicies"],
        "crd.antrea.io": ["clusternetworkpolicies", "networkpolicies"],
    }


def test_the_schema_knows_every_flag_and_its_choices():
    flags = {option.opts[0].removeprefix("--"): option.type for option in COMMAND.params}
    known = SCHEMA["flags"]["properties"]
    assert known.keys() == flags.keys() - NOT_FOR_USERS, "update deploy/chart/values.schema.json"
    for name, rule in known.items():
        if isinstance(kind := flags[name], click.Choice):
            assert [choice for choice in rule["enum"] if isinstance(choice, str)] == list(kind.choices)
        elif isinstance(kind, click.IntRange):
            assert (rule["minimum"], rule["maximum"]) == (kind.min, kind.max)


def test_the_schema_and_the_docs_list_every_value():
    assert SCHEMA.keys() - {"global"} == VALUES.keys()
    names = set()
    for name in VALUES:
        inner = {} if name in ("flags", "updateStrategy") else SCHEMA[name].get("properties", {})
        names |= {f"{name}.{each}" for each in inner} or {name}
    rows = (CHECKOUT / "docs/reference/helm-values.md").read_text().splitlines()
    assert {name for row in rows if "|" in row for name in re.findall("`(.+?)`", row.split("|")[1])} == names


def test_values_reach_the_agent_as_people_write_them(monkeypatch):
    values = """
        apiServer: https://[fd00::1]:6443
        metrics: {port: 9000}
        flags:
          max-flows: 2000000
          dns-cache: false
          xdp: off
          network-policy: off
          encryption: off
          cluster-cidr: [10.0.0.0/12, 'fd00::/48']
          uplink: [eth0, eth1]
          masquerade: [ipv4]
          secondary-icmp-types: [0, 8]
          flow-log: '/log/$(NODE_IP) "a": #b'
    """
    options = options_of(values, monkeypatch)
    assert (options.api_server, options.metrics_bind_address) == (
        "https://[fd00::1]:6443",
        ("192.0.2.7", 9000),
    )
    assert (options.max_flows, options.dns_cache, options.xdp, options.network_policy) == (
        2e6,
        False,
        "off",
        "off",
    )
    assert (options.uplink, options.masquerade, options.secondary_icmp_types) == (
        ("eth0", "eth1"),
        {4},
        {0, 8},
    )
    assert (options.encryption, list(map(str, options.cluster_cidrs))) == (
        "off",
        ["10.0.0.0/12", "fd00::/48"],
    )
    assert options.flow_log == '/log/$(NODE_IP) "a": #b'


def test_metrics_are_served_on_an_ipv6_node_too(monkeypatch):
    assert options_of("", monkeypatch, "fd00::7").metrics_bind_address == ("fd00::7", 19249)


def test_metrics_stay_on_localhost_until_the_node_has_an_address(monkeypatch):
    options = options_of("", monkeypatch, node_ip="")
    assert (options.metrics_bind_address, options.metrics_on_node_address) == (("127.0.0.1", 19249), True)


@pytest.mark.parametrize(
    "example", sorted(CHECKOUT.glob("deploy/examples/*/values.yaml")), ids=lambda p: p.parent.name
)
def test_the_agent_accepts_each_example(example, monkeypatch):
    assert options_of(example.read_text(), monkeypatch).pod_dir


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ("apiserver: https://192.0.2.1", "apiserver"),
        ("apiServer: 192.0.2.1:6443", "apiServer"),
        ("flags: {maxFlows: 5000}", "maxFlows"),
        ("flags: {routing: bgp}", "routing"),
        ("flags: {mtu: 100}", "mtu"),
        ("cni: {binDir: bin}", "binDir"),
    ],
)
def test_a_bad_value_is_named(values, named):
    done = run_helm("template", CHART, "--kube-version=1.34.0", values=values)
    assert done.returncode and named in done.stderr


def test_a_cluster_too_old_for_the_admission_policy_is_refused():
    done = run_helm("template", CHART, "--kube-version=1.29.4")
    assert done.returncode and "kubeVersion" in done.stderr


def test_monitoring_is_optional_and_carries_the_tested_files():
    assert not {"PodMonitor", "PrometheusRule", "ConfigMap"} & render().keys()
    enabled = {"enabled": True, "labels": {"release": "prometheus"}}
    objects = render(json.dumps(dict.fromkeys(("podMonitor", "prometheusRule", "dashboard"), enabled)))
    assert objects["PrometheusRule"]["spec"] == yaml.safe_load((CHART / "monitoring/alerts.yaml").read_text())
    assert list(objects["ConfigMap"]["data"].values()) == [(CHART / "monitoring/dashboard.json").read_text()]
    assert objects["PodMonitor"]["spec"]["selector"] == objects["DaemonSet"]["spec"]["selector"]
    assert objects["PodMonitor"]["metadata"]["labels"]["release"] == "prometheus"


def test_helm_installs_and_upgrades_on_a_real_server(in_sandbox, tmp_path):
    require_kubernetes()
    path = "/apis/apps/v1/namespaces/kube-system/daemonsets/dataplane-agent"
    with ControlPlane(tmp_path) as server:
        release = ["dataplane-agent", CHART, "--namespace=kube-system", f"--kubeconfig={server.kubeconfig}"]
        for verb, values, strategy in (
            ("install", "", {"maxSurge": 1, "maxUnavailable": 0}),
            (
                "upgrade",
                "updateStrategy: {rollingUpdate: {maxSurge: 10%}}",
                {"maxSurge": "10%", "maxUnavailable": 0},
            ),
        ):
            done = run_helm(verb, *release, values=values)
            assert done.returncode == 0, done.stderr
            assert "kubectl -n kube-system rollout status daemonset/dataplane-agent" in done.stdout
            assert server.request("GET", path)["spec"]["updateStrategy"]["rollingUpdate"] == strategy
