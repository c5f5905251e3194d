"""The answers that `kubectl dataplane policy suggest` needs besides the service map. They run on the loop."""

from collections import defaultdict

from control.agent.dns import Dns, configured_servers
from control.agent.view import AgentView
from control.graph_edges import End
from control.model.objects import ClusterNetworkPolicy
from control.policy_facts import Labels, PolicyFacts
from dataplane.addresses import Address, address_text, gateway_of
from dataplane.policy_state import host_prefix


def policy_facts(view: AgentView, /, *, services: list[str]) -> PolicyFacts:
    view.policy.require_synced()
    cluster = view.cluster
    nodes = [*view.network.peers.values(), *filter(None, [cluster.own_node])]
    addresses = [address for node in nodes for address in node.addresses]
    if view.local_node and view.local_node.tunnel:
        addresses += (gateway_of(cidr) for node in nodes for cidr in node.pod_cidrs)
    servers = view.policy.dns_endpoints(configured_servers(view.options, cluster.dns_servers))
    return PolicyFacts(
        node_addresses=list(map(str, addresses)),
        pod_cidrs=[str(cidr) for node in nodes for cidr in node.pod_cidrs],
        dns_servers=list({(_end_at(view, each.address), each.port) for each in servers or ()}),
        endpoints={name: _endpoints_of(view, name) for name in map(str, services)},
        enforced=[policy.title for policy in view.policy.policies if not policy.is_audited],
        serves_cluster_policies=view.serves(ClusterNetworkPolicy),
    )


def workloads(view: AgentView, /, *, namespace: object) -> dict[str, list[Labels]]:
    """The labels of each workload's pods. Policy does not apply to pods on their node's network."""
    found = defaultdict(set)
    for pod in view.cluster.names.all_pods():
        if pod.name.namespace == namespace and pod.api_object and not pod.host_network:
            found[pod.identity.workload].add(tuple(sorted(pod.labels.items())))
    return {workload: list(map(dict, labels)) for workload, labels in found.items()}


def given_addresses(view: AgentView, dns: Dns, /, *, namespace: object) -> dict[str, set[str]]:
    """By name, the addresses that this node's pods of a namespace are remembered to have been given."""
    found = defaultdict(set)
    for pod in view.attachments():
        for given in dns.given_to(pod.link.name) if pod.pod_namespace == namespace else ():
            found[given.pattern].add(address_text(given.address))
    return found


def _end_at(view: AgentView, address: Address) -> End:
    pod = view.cluster.names.owner_of(host_prefix(address))
    return End(pod.name.namespace, pod.identity.workload) if pod else End(ip=str(address))


def _endpoints_of(view: AgentView, service: str) -> list[str]:
    exposures = filter(None, map(view.cluster.exposures.get, view.cluster.exposures.keys_of(service)))
    return list({str(backend.address) for each in exposures for backend in each.frontend.backends})
