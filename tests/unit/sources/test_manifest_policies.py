"""Policies in files, as people write them."""

import pytest

from control.model.objects import key_of
from control.sources.manifests.controller import SliceController
from control.sources.manifests.parsing import parse
from dataplane.limits import Limits
from tests.harness.model.policies import Compiled, pod

FILE = """
apiVersion: v1
kind: Namespace
metadata: {name: ops, labels: {tier: 1.10}}
---
apiVersion: v1
kind: Pod
metadata:
  name: probe
  namespace: ops
  annotations:
    k8s.v1.cni.cncf.io/network-status: '[{"name": "shop/storage", "interface": "net1", "ips": ["192.0.2.2"]}]'
spec: {containers: [{ports: [{name: metrics, containerPort: 9090}]}]}
status: {podIP: 10.244.2.5}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: web, namespace: shop, annotations: }
spec:
  podSelector:
  ingress:
  - from: [{namespaceSelector: {matchLabels: {tier: 1.10}}}]
    ports: [{port: 80, endPort: 90}]
  egress:
  - ports: [{port: metrics}]
---
apiVersion: policy.networking.k8s.io/v1alpha2
kind: ClusterNetworkPolicy
metadata: {name: guard}
spec:
  tier: Admin
  priority: 10
  subject: {namespaces: {}}
  ingress:
  - {action: Deny, from: [{namespaces: {}}], protocols: [{tcp: {destinationPort: {number: 85}}}]}
---
apiVersion: k8s.cni.cncf.io/v1beta1
kind: MultiNetworkPolicy
metadata: {name: storage, namespace: shop, annotations: {k8s.v1.cni.cncf.io/policy-for: storage}}
spec:
  podSelector: {}
  ingress: [{from: [{namespaceSelector: {}}]}]
---
apiVersion: projectcalico.org/v3
kind: NetworkPolicy
metadata: {name: foreign, namespace: shop}
"""


def compiled_from(text):
    contents = parse("policies.yaml", text.encode(), Limits())
    compiled = Compiled(pod("web", 1, 10, annotations={"k8s.v1.cni.cncf.io/networks": "storage"}))
    changes = SliceController().update(contents.items)
    compiled.hear(changes)
    compiled.compile()
    return (
        compiled,
        {key_of(item).name for item in changes.values()},
        contents.problems + compiled.problem_lines(),
    )


def test_every_scalar_means_what_it_would_to_the_api_server():
    compiled, names, problems = compiled_from(FILE)
    assert (names, problems) == ({"ops", "probe", "web", "guard", "storage"}, [])
    ports = (79, 80, 85, 90, 9090)
    assert [port for port in ports if compiled.allows("web", "ingress", "10.244.2.5", f"{port}/TCP")] == [
        80,
        90,
    ]
    assert [port for port in ports if compiled.allows("web", "egress", "10.244.2.5", f"{port}/TCP")] == [9090]
    assert [compiled.allows("web/net1", "ingress", f"192.0.2.{last}") for last in (2, 3)] == [True, False]


@pytest.mark.parametrize(
    "head",
    [
        "kind: NetworkPolcy",
        "apiVersion: networking.k8s.io/v1\nkind: network policy",
        *(
            f"apiVersion: {version}\nkind: NetworkPolicy"
            for version in ("extensions/v1beta1", "Networking.K8s.io/v1", "network.k8s.io/v1", "apps/v1")
        ),
    ],
)
def test_a_misspelled_policy_is_reported_and_still_enforced(head):
    compiled, _, [problem] = compiled_from(head + "\nmetadata: {name: closed, namespace: shop}\n")
    assert "it needs `apiVersion: networking.k8s.io/v1` and `kind: NetworkPolicy`" in problem
    assert not compiled.allows("web", "ingress", "10.244.2.5")


def test_a_policy_in_a_misspelled_list_with_misspelled_keys_is_enforced():
    policy = "{APIVersion: networking.k8s.io/v1, Kind: NetworkPolicy, Metadata: {Name: a, Namespace: shop}}"
    compiled, _, problems = compiled_from(f"Kind: list\nItems: [{policy}]")
    assert len(problems) == 8
    assert not compiled.allows("web", "ingress", "10.244.2.5")


def test_rules_that_are_indented_out_of_the_spec_are_named():
    _, _, [problem] = compiled_from(FILE.replace("  egress:\n", "egress:\n"))
    assert "NetworkPolicy shop/web: the unknown key 'egress' is ignored" in problem
