"""An agent that is cut off, and whose only way to the API server is a Service."""

import json
import socket
from ipaddress import ip_address
from types import SimpleNamespace

import pytest

from control.agent.outage import api_access
from control.model.exposure import Exposure, ExposureKind
from control.sources.api import reachability
from control.sources.api.credentials import Credentials
from dataplane.problems import Problems
from dataplane.state import Endpoint, Frontend, FrontendKey, Protocol
from tests.harness.model import api_service
from tests.harness.model.builders import Programmed

LOOPBACK = ip_address("127.0.0.1")


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0)
    monkeypatch.setattr(reachability, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def cut_off(folder, cluster, dialled, is_verified=False):
    server = {"server": f"https://{dialled}", "insecure-skip-tls-verify": not is_verified}
    config = {
        "current-context": "own",
        "contexts": [{"name": "own", "context": {"cluster": "own"}}],
        "clusters": [{"name": "own", "cluster": server}],
    }
    (folder / "kubeconfig").write_text(json.dumps(config))
    way = Credentials(folder / "kubeconfig", None).reachability
    way.addresses = frozenset([dialled])
    way.note_failure()
    options = SimpleNamespace(bpffs_dir=folder, state_dir=folder, services=False)
    return api_access.ApiAccess(options, cluster, way, Problems(api_access.log))


def test_the_balancer_is_off_and_on_in_turns(tmp_path, clock):
    balancer = api_service.BALANCERS[4]
    claim = (
        api_service.other(4, ingress=[{"ip": balancer}]),
        api_service.endpoints("a", 4, api_service.SERVERS[4]),
    )
    model = Programmed(*api_service.api(4), *claim)
    access = cut_off(tmp_path, model.cluster, Endpoint(ip_address(balancer), 6443))
    carried = []
    for seconds in (1, 4, 10, 10, 10):
        clock.now += seconds
        model.add(access.follow())
        carried.append(api_service.key(balancer) in model.frontends)
    assert carried == [True, False, True, False, True]


@pytest.mark.parametrize(
    ("listening", "is_verified", "is_removed"),
    [("", False, False), ("server balancer", False, False), ("server", False, True), ("", True, True)],
)
def test_a_start_removes_the_balancer_only_if_the_agent_can_do_without(
    tmp_path, clock, monkeypatch, listening, is_verified, is_removed
):
    removed = set()
    monkeypatch.setattr(api_access, "withdraw_frontends", lambda keys, folder: removed.update(keys) or ())
    with socket.socket() as first, socket.socket() as second:
        for name, listener in (("server", first), ("balancer", second)):
            listener.bind((str(LOOPBACK), 0))
            if name in listening:
                listener.listen()
        server, balancer = (Endpoint(LOOPBACK, each.getsockname()[1]) for each in (first, second))
        cluster, cluster_ip = Programmed().cluster, ip_address(api_service.CLUSTER_IPS[4])
        exposure = Exposure(ExposureKind.CLUSTER_IP, Frontend(frozenset([server])))
        cluster.restore_api_exposures({FrontendKey(cluster_ip, 443, Protocol.TCP): exposure})
        access = cut_off(tmp_path, cluster, balancer, is_verified)
        clock.now += 4
        access.follow()
        access.unblock(None)
    assert FrontendKey(*server, Protocol.TCP) in removed
    assert (FrontendKey(*balancer, Protocol.TCP) in removed) == is_removed
