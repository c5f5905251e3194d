"""The traffic suite's Service tests, at each stage of the way from kube-proxy to the agent.

They also run under kube-proxy alone, which tells its own failures from those that the agent causes.
"""

import inspect

import pytest

from tests.harness.services.worlds import Stage, in_stages
from tests.harness.suites import cluster_ip, collect, external, host_ports, nat

pytestmark = [
    pytest.mark.long,
    in_stages(Stage.KUBE_PROXY_ALONE, Stage.NO_SERVICES, Stage.BOTH, Stage.RULES_LEFT),
]

QUICK = {
    cluster_ip.test_connections_spread_over_the_backends,
    cluster_ip.test_a_pod_reaches_itself,
    external.test_connections_from_outside_spread,
    external.test_local_policy_keeps_the_clients_address_and_node,
    host_ports.test_every_client_reaches_a_host_port,
}

KUBE_PROXY_FAILS = {
    cluster_ip.test_a_udp_flow_that_began_before_its_service_starts_to_work: "misses this flow",
    cluster_ip.test_a_packet_from_mid_connection_picks_no_backend: "picks a backend for it",
}

# These ask the agent, or need its host ports.
NEED_AN_AGENT = {
    cluster_ip.test_edits_take_effect,
    nat.test_large_messages_pass_on_every_path,
    host_ports.test_every_client_reaches_a_host_port,
    host_ports.test_a_host_port_opens_only_where_it_was_asked_for,
    host_ports.test_del_closes_the_port_and_the_next_pod_gets_its_udp_flows,
}


def is_quick(item, stage):
    return stage is not Stage.KUBE_PROXY_ALONE and item.function in QUICK


def known_failure(test, stage, parameters):
    if stage.agent_serves:
        return None
    if test is external.test_without_endpoints_it_is_refused and parameters["frontend"] != "node-port":
        return "kube-proxy lets the node's own packets leave"
    if test is external.test_a_pod_is_an_outsider_at_another_nodes_port and stage is Stage.NO_SERVICES:
        return (
            "kube-proxy takes the pods of other nodes for its own, unless it has --detect-local-mode=NodeCIDR"
        )
    return test in KUBE_PROXY_FAILS and f"kube-proxy {KUBE_PROXY_FAILS[test]}"


@pytest.fixture(autouse=True)
def _expectations(request, setting):
    _, stage = setting
    if stage is Stage.KUBE_PROXY_ALONE and request.function in NEED_AN_AGENT:
        pytest.skip("there is no agent")
    if reason := known_failure(request.function, stage, request.node.callspec.params):
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))


def fits_any_cluster(test):
    takes_a_world = "world" in inspect.signature(test).parameters
    return takes_a_world and test is not cluster_ip.test_dpctl_shows_what_is_programmed


TestClusterIp = collect(cluster_ip, fits_any_cluster)
TestExternal = collect(external, fits_any_cluster)
TestNat = collect(nat, fits_any_cluster)
TestHostPorts = collect(host_ports, fits_any_cluster)
