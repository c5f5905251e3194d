"""Which Pods an agent deletes when it runs under another Node's name."""

import json
from ipaddress import ip_address
from unittest.mock import Mock

from control.lab.traffic import eventually
from control.model.names import Name
from control.sources.api import stranded_pods

# The Node's own CIDR, a host network or another CNI's range, and a CIDR that it has lost.
SHOWN = {"inside": "10.244.2.2", "namesake": "192.0.2.2", "stranded": "10.244.1.4"}
GIVEN = {"inside": "10.244.2.2", "namesake": "10.244.1.3", "stranded": "10.244.1.4"}


def pod(name):
    owners = [{"kind": "StatefulSet", "controller": True}]
    metadata = {"namespace": "shop", "name": name, "uid": name, "ownerReferences": owners}
    return {"metadata": metadata, "status": {"podIPs": [{"ip": SHOWN[name]}]}}


def test_only_a_pod_that_shows_an_address_given_here_is_deleted(monkeypatch):
    lists = {
        "/api/v1/nodes": [{"metadata": {"name": "n2"}, "spec": {"podCIDRs": ["10.244.2.0/24"]}}],
        "/api/v1/pods": list(map(pod, SHOWN)),
    }
    connection = Mock(get=lambda path, query: json.dumps({"items": lists[path]}))
    monkeypatch.setattr(stranded_pods, "ApiConnection", lambda access, silence: connection)
    deleter = stranded_pods.StrandedPods("n2", Mock(), Mock())
    deleter.replace({Name("shop", name): {ip_address(address)} for name, address in GIVEN.items()})
    eventually(lambda: connection.close.called)
    deleter.replace({})
    assert {call.args[1] for call in connection.delete.call_args_list} == {"stranded"}
