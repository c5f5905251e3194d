"""Half a character, which a JSON manifest can spell, in each text that policy shows."""

import json

from control.lab import objects
from control.model.objects import key_of
from control.sources.manifests.parsing import parse
from dataplane.limits import Limits
from tests.harness.model.policies import Compiled, multus, pod


def compiled_from_json(*manifests):
    compiled = Compiled(pod("web", 1, 10))
    items = parse("all.json", json.dumps(manifests).encode(), Limits()).items
    compiled.hear({key_of(item): item for item in items.values()})
    compiled.compile()
    return compiled


def test_in_the_name_of_a_rule():
    rules = [{"name": "\U0001f600 x\ud83d", "action": "Deny", "from": [{"namespaces": {}}]}]
    compiled = compiled_from_json(objects.admin_policy("a", 1, subject={"namespaces": {}}, ingress=rules))
    rule = compiled.deciding("web", "ingress", "10.244.1.10")
    assert rule.name == "ingress[0] \U0001f600 x\ufffd"
    assert rule.id


def test_in_the_names_of_networks_and_interfaces():
    rules = [{"from": [{"podSelector": {}}]}]
    compiled = compiled_from_json(
        objects.multi_network_policy("m", "side\ud83d", namespace="shop", ingress=rules),
    )
    compiled.put(pod("web", 1, 10, annotations=multus("side\ud83d@net\udc00")))
    assert compiled.compiler.secondary_rules["web"]["net\ufffd"].networks == {"shop/side\ufffd"}
    assert [group.name for group in compiled.secondary.groups] == ["all pods in shop on shop/side%EF%BF%BD"]
