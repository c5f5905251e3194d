"""Half a character, which a JSON manifest can spell, is refused in each text that policy shows."""

import json

import pytest

from control.lab import objects
from control.model.objects import key_of
from control.sources.documents import BrokenFileError
from control.sources.manifests.parsing import parse
from dataplane.limits import Limits
from tests.harness.model.policies import Compiled, multus, pod


def compiled_from_json(*manifests):
    compiled = Compiled(pod("web", 1, 10))
    items = parse("all.json", json.dumps(manifests).encode(), Limits()).items
    compiled.hear({key_of(item): item for item in items.values()})
    compiled.compile()
    return compiled


def policy_with_rule(name):
    rules = [{"name": name, "action": "Deny", "from": [{"namespaces": {}}]}]
    return objects.admin_policy("a", 1, subject={"namespaces": {}}, ingress=rules)


def test_in_the_name_of_a_rule():
    with pytest.raises(BrokenFileError, match="not UTF-8 or UTF-16 text"):
        compiled_from_json(policy_with_rule("x\ud83d"))
    rule = compiled_from_json(policy_with_rule("\U0001f600 x")).deciding("web", "ingress", "10.244.1.10")
    assert rule.name == "ingress[0] \U0001f600 x"
    assert rule.id


def test_in_the_names_of_networks_and_interfaces():
    rules = [{"from": [{"podSelector": {}}]}]
    for manifest in (
        objects.multi_network_policy("m", "side\ud83d", namespace="shop", ingress=rules),
        pod("web", 1, 10, annotations=multus("side@net\udc00")),
    ):
        with pytest.raises(BrokenFileError, match="not UTF-8 or UTF-16 text"):
            compiled_from_json(manifest)
    compiled = compiled_from_json(objects.multi_network_policy("m", "sidé", namespace="shop", ingress=rules))
    compiled.put(pod("web", 1, 10, annotations=multus("sidé@neté")))
    assert compiled.compiler.secondary_rules["web"]["neté"].networks == {"shop/sidé"}
    assert [group.name for group in compiled.secondary.groups] == ["all pods in shop on shop/sid%C3%A9"]
