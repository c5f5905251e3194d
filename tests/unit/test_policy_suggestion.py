"""Suggested policies for traffic and clusters that the lab does not have."""

import msgspec
import pytest
import yaml

from control.dpctl.client import Agent
from control.dpctl.plugin.agents import AbsentAgent, Agents
from control.dpctl.policy.suggest import suggest
from control.graph_edges import OTHER_UNKNOWN, Counts, Edge, End, NodeGraph
from control.policy_facts import PolicyFacts

WEB, JOB = End("shop", "Deployment/web"), End("shop", "CronJob/report")
WORKLOADS = {
    WEB.workload: [{"app": "web", "version": "1", "pod-template-hash": each} for each in "ab"],
    JOB.workload: [{"team": "a", "job-name": "report-29000000", "controller-uid": "1"}],
}
TO_DNS = {
    "to": [{"ipBlock": {"cidr": "169.254.20.10/32"}}],
    "ports": [{"protocol": each, "port": 53} for each in ("TCP", "UDP")],
}


class Answering(Agent):
    def __init__(self, edges, serves_cluster_policies):
        super().__init__()
        counts, encoded = Counts(1, last_answered=2, last_seen=2), map(msgspec.json.encode, edges)
        self.answers = {
            b"own-node": {"podCIDRs": []},
            b"graph": NodeGraph("n1", 1, [(msgspec.Raw(each), counts) for each in encoded]),
            b"policy-facts": PolicyFacts(
                ["192.0.2.1"], ["10.244.0.0/24", "10.244.1.0/24"], [(End(ip="169.254.20.10"), 53)],
                {"default/kubernetes": ["198.51.100.2", "198.51.100.3"]}, [], serves_cluster_policies,
            ),
            b"workloads": WORKLOADS,
            b"given-addresses": {"api.test": ["203.0.113.1"]},
        }  # fmt: skip

    def send(self, request, timeout):
        yield msgspec.json.encode({"result": self.answers[request.split()[0]]})


def suggested(*edges, serves=True, read_object=lambda path: None, **other_agents):
    agents = Agents(lambda: {"n1": Answering(edges, serves), **other_agents})
    text = suggest(agents, read_object, "shop", 3600)
    comment = " ".join(line[2:] for line in text.splitlines() if line.startswith("#"))
    return {each["metadata"]["name"]: each["spec"] for each in yaml.safe_load_all(text)}, comment


def edge(source, destination, port=443, protocol="TCP", **fields):
    return Edge(source, destination, "forwarded", protocol, port, **fields)


def test_a_workloads_own_selector_is_used_and_else_its_lasting_labels():
    own = {"matchExpressions": [{"key": "tier", "operator": "Exists"}]}
    objects = {"/apis/apps/v1/namespaces/shop/deployments/web": {"spec": {"selector": own}}}
    specs, comment = suggested(*(edge(JOB, WEB, port) for port in (80, 81, 82, 90)), read_object=objects.get)
    ports = [{"protocol": "TCP", "port": 80, "endPort": 82}, {"protocol": "TCP", "port": 90}]
    assert specs["allow-web"] == {
        "podSelector": own,
        "policyTypes": ["Ingress"],
        "ingress": [{"from": [{"podSelector": {"matchLabels": {"team": "a"}}}], "ports": ports}],
    }
    assert specs["allow-report"]["egress"] == [{"to": [{"podSelector": own}], "ports": ports}, TO_DNS]
    assert specs["default-deny"]["egress"] == [TO_DNS] and "Nothing was missed" in comment


def test_names_are_spread_over_rules_that_the_schema_allows():
    specs, _ = suggested(*(edge(WEB, End(dns=f"host-{number}.test")) for number in range(30)))
    assert [len(rule["to"][0]["domainNames"]) for rule in specs["shop-web-domains"]["egress"]] == [25, 5]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"serves": False}, "has no ClusterNetworkPolicy"),
        ({"read_object": lambda path: "openapi" in path and {"networks": {}}}, "experimental"),
    ],
)
def test_where_no_rule_can_have_names_they_are_allowed_by_address(options, words):
    specs, comment = suggested(
        edge(WEB, End(dns="api.test")), edge(WEB, End(dns="forgotten.test")), **options
    )
    assert list(specs) == ["allow-web", "default-deny"] and words in comment
    assert specs["allow-web"]["egress"][0]["to"] == [{"ipBlock": {"cidr": "203.0.113.1/32"}}]
    assert "none is allowed, for forgotten.test" in comment


def test_a_public_port_admits_the_outside_but_no_pod_and_a_service_all_its_endpoints():
    visits = (edge(End(ip=f"203.0.113.{number}"), WEB) for number in range(17))
    specs, _ = suggested(*visits, edge(WEB, End("default", service="kubernetes", ip="198.51.100.2")))
    assert specs["allow-web"]["ingress"][0]["from"] == [
        {"ipBlock": {"cidr": "0.0.0.0/0", "except": ["10.244.0.0/23"]}}
    ]
    assert specs["allow-web"]["egress"][0]["to"] == [{"ipBlock": {"cidr": "198.51.100.2/31"}}]


def test_what_was_missed_is_said_and_names_stay_comment():
    specs, comment = suggested(
        edge(WEB, OTHER_UNKNOWN, None, None),
        edge(WEB, End(dns="evil\nkind: Pod"), None, "ICMP"),
        edge(End(node="n1"), WEB),
        n2=AbsentAgent("it is away"),
    )
    assert list(specs) == ["default-deny"]
    for words in ("traffic of n2 is not known", "no room to tell them apart", "evil\\nkind: Pod ICMP"):
        assert words in comment


def test_a_cron_job_without_pods_is_selected_by_its_template_or_else_missed():
    backup = edge(End("shop", "CronJob/backup"), WEB)
    assert "Missed or left out: - shop/CronJob/backup has no pod" in suggested(backup)[1]
    job = {"spec": {"jobTemplate": {"spec": {"template": {}}}}}
    specs, _ = suggested(
        backup, edge(WEB, JOB), read_object=lambda path: path.endswith("cronjobs/backup") and job
    )
    assert list(specs) == ["allow-report", "allow-web", "allow-backup", "default-deny"]
    assert specs["allow-backup"]["podSelector"] == {}
