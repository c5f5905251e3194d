"""Other networks' policies on a real API server, which the agent reads with the shipped ClusterRole."""

import pytest
import yaml

from control.lab import objects
from control.lab.traffic import eventually
from control.sources.api.foreign_policies import KINDS, MOST_NAMED, plural_of
from tests.harness.checkout import CHECKOUT
from tests.harness.doctor import problems
from tests.harness.lab.api_lab import ApiLab
from tests.harness.prerequisites import require_kubernetes
from tests.harness.sources.api import create

pytestmark = pytest.mark.long

MANIFEST = CHECKOUT / "deploy/dataplane-agent.yaml"
VERSIONS = {"Cilium": "v2", "Calico": "v1", "Antrea": "v1beta1"}
ACCESS = ("ServiceAccount", "ClusterRole", "ClusterRoleBinding")


def policy(network, kind, name):
    is_namespaced = kind == KINDS[network][1][0]
    metadata = {"name": name, **({"namespace": "default"} if is_namespaced else {})}
    return {"apiVersion": f"{KINDS[network][0]}/{VERSIONS[network]}", "kind": kind, "metadata": metadata}


@pytest.fixture
def lab(in_sandbox, tmp_path):
    require_kubernetes()
    with ApiLab(1, families=[4], agents=False) as lab:
        shipped = {each["kind"]: each for each in yaml.safe_load_all(MANIFEST.read_text()) if each}
        lab.apply(*(shipped[kind] for kind in ACCESS))
        lab.role = shipped["ClusterRole"]
        account = "/api/v1/namespaces/{namespace}/serviceaccounts/{name}".format(
            **shipped["ServiceAccount"]["metadata"]
        )
        token = lab.control_plane.request("POST", f"{account}/token", {"spec": {}})["status"]["token"]
        config = yaml.safe_load(lab.control_plane.kubeconfig.read_text())
        config["users"][0]["user"] = {"token": token}
        (tmp_path / "kubeconfig").write_text(yaml.safe_dump(config))
        lab.nodes[0].start_agent("--backend=netlink", f"--kubeconfig={tmp_path}/kubeconfig")
        yield lab


def test_policies_of_other_networks_are_named(lab):
    def found():
        return problems(lab.nodes[0], "foreign-policies")

    assert found() == []
    examples = [policy(network, kind, "guard") for network, (_, kinds) in KINDS.items() for kind in kinds]
    lab.apply(*(objects.definition(plural_of(each["kind"]), each) for each in examples))
    assert found() == []

    for each in [*examples, *(policy("Cilium", "CiliumNetworkPolicy", f"p{n:02}") for n in range(14))]:
        create(lab.control_plane, each)
    eventually(lambda: len(found()) == len(examples))
    many, *others = found()
    assert many.startswith("Cilium's CiliumNetworkPolicy is not enforced") and many.endswith(
        "/p08 and 5 more"
    )
    assert many.count("default/") == MOST_NAMED
    assert [(each.partition(" is ")[0], each.rpartition(" ")[2]) for each in others] == [
        ("Cilium's CiliumClusterwideNetworkPolicy", "guard"),
        ("Calico's NetworkPolicy", "default/guard"),
        ("Calico's GlobalNetworkPolicy", "guard"),
        ("Antrea's NetworkPolicy", "default/guard"),
        ("Antrea's ClusterNetworkPolicy", "guard"),
    ]

    lab.apply(
        {**lab.role, "rules": [rule for rule in lab.role["rules"] if "cilium.io" not in rule["apiGroups"]]}
    )
    eventually(lambda: "may not look for objects of Cilium's CiliumNetworkPolicy" in found()[0])
    assert found()[2:] == others[1:]

    lab.control_plane.stop_api_server()
    (unfinished,) = found()
    assert "cannot ask the API server for other networks' policies" in unfinished
