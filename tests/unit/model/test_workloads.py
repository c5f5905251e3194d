"""A pod's workload, the node of an address, and why a Service is empty."""

from ipaddress import ip_address, ip_network

import msgspec
import pytest

from control.lab import objects
from control.model.empty_service import why_empty
from control.model.names import Name, Names
from control.model.node_index import NodeIndex
from control.model.objects import EndpointSlice, Pod, Service
from dataplane.addresses import encode_address
from dataplane.limits import Limits
from dataplane.state import Peer

ADDRESS = ip_address("10.244.1.2")


def pod(controller=None, labels=None, addresses=(str(ADDRESS),), **status):
    manifest = objects.pod("web-1", "n1", addresses, "shop", labels, controller=controller)
    manifest["status"] |= status
    return msgspec.convert(manifest, Pod)


def names_with(*pods):
    names = Names("n1", Limits(), lambda: 100)
    for each in pods:
        names.set_pod(Name("shop", "web-1"), each)
    return names


@pytest.mark.parametrize(
    ("controller", "labels", "workload"),
    [
        (None, {}, "Pod/web-1"),
        ("Node/n1", {}, "Pod/web-1"),
        ("ReplicaSet/my-web-5d4f8", {"pod-template-hash": "5d4f8"}, "Deployment/my-web"),
        ("ReplicaSet/web-5d4f8", {"rollouts-pod-template-hash": "5d4f8"}, "Rollout/web"),
        ("ReplicaSet/web-5d4f8", {}, "ReplicaSet/web-5d4f8"),
        ("ReplicaSet/web", {"pod-template-hash": "5d4f8"}, "ReplicaSet/web"),
        ("StatefulSet/db", {}, "StatefulSet/db"),
        ("Job/backup-29975760", {}, "CronJob/backup"),
        ("Job/migrate-42", {}, "Job/migrate-42"),
        ("Job/migrate-20261229", {}, "Job/migrate-20261229"),
        ("Cluster/postgres", {}, "Cluster/postgres"),
    ],
)
def test_the_workload(controller, labels, workload):
    assert names_with(pod(controller, labels)).identity_at(encode_address(ADDRESS), 100).workload == workload


def test_a_flow_from_before_the_pods_object_was_read_gets_its_workload():
    names = names_with()
    names.set_local_pod("link", Name("shop", "web-1"), [ADDRESS])
    names.set_pod(Name("shop", "web-1"), pod("StatefulSet/web"))
    assert names.identity_at(encode_address(ADDRESS), 5).workload == "StatefulSet/web"


def test_a_node_that_replaces_another_keeps_its_address_whichever_goes():
    peer = Peer((ip_address("192.0.2.1"),), (ip_network("10.244.1.0/24"), ip_network("fd00:1::/64")))
    own, gateway, hosted, far = (
        encode_address(ip_address(a)) for a in ("192.0.2.1", "10.244.1.1", "fd00:1::9", "10.244.2.2")
    )
    for leaving, staying in (("old", "new"), ("new", "old")):
        index = NodeIndex("here")
        for name, node in (("old", peer), ("new", peer), (leaving, None)):
            index.set_node(name, node)
        assert (index.node_at(own), index.node_at(gateway), index.node_hosting(hosted)) == (staying,) * 3
        assert (index.node_at(hosted), index.node_hosting(far)) == (None, None)


WEB, HTTP = {"app": "web"}, [{"name": "http", "port": 80}]
UNREADY = [objects.endpoint(f"10.244.1.{number}", ready=False) for number in (2, 3)]


@pytest.mark.parametrize(
    ("selector", "endpoints", "pods", "words"),
    [
        (WEB, (4, UNREADY, HTTP), [], "none of its 2 endpoints is ready"),
        (WEB, (6, ["fd00::1"], HTTP), [], "no IPv4 address"),
        ({"app": "wbe"}, None, [pod(labels=WEB)], "selector app=wbe matches no pod in the namespace shop"),
        (WEB, None, [pod(labels=WEB, phase="Failed")], "app=web is running"),
        (WEB, (4, ["10.244.1.2"], []), [pod(labels=WEB)], "declares the port that its targetPort names"),
        (None, None, [], "it has no selector"),
        (None, (4, ["10.244.1.2"], [{"name": "web", "port": 80}]), [], "has a TCP port named 'http'"),
    ],
)
def test_why_a_service_is_empty(selector, endpoints, pods, words):
    service = msgspec.convert(
        objects.service("web", ["10.96.0.1"], HTTP, namespace="shop", selector=selector), Service
    )
    service = msgspec.json.decode(msgspec.json.encode(service), type=Service)  # as from the journal
    slices = [msgspec.convert(objects.endpoint_slice("web", *endpoints), EndpointSlice)] if endpoints else []
    assert words in why_empty(service, slices, service.spec.ports[0], 4, names_with(*pods).all_pods())
