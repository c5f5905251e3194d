"""The policy APIs as their specifications word them, for one connection. It shares nothing with the agent."""

from ipaddress import ip_address, ip_network
from typing import NamedTuple


class ConnectionAttempt(NamedTuple):
    """The connection that the evaluator is asked about."""

    source: str
    destination: str
    protocol: str
    port: int


class Evaluator:
    """Decides whether policies allow a connection. It takes manifests as the API server would store them.

    `looked_up` has, by a client's and a server's address, the names for which the one was given the other.
    Policies under audit count only `with_audited`.
    """

    def __init__(self, manifests, looked_up=None, with_audited=False):
        self._manifests = [m for m in manifests if with_audited or not _is_audited(m)]
        self._looked_up = looked_up or {}
        self._namespaces = {m["metadata"]["name"]: _labels(m) for m in self._of("Namespace")}

    def allows(self, connection):
        client, server = self._pod_at(connection.source), self._pod_at(connection.destination)
        node = self._node_at(connection.source)
        if server and node and node["metadata"]["name"] == server["spec"]["nodeName"]:
            return True
        return (not client or self._lets(client, "egress", connection.destination, connection)) and (
            not server or self._lets(server, "ingress", connection.source, connection)
        )

    def _lets(self, pod, direction, peer, connection):
        cluster = self._of("ClusterNetworkPolicy")
        admin = self._of("AdminNetworkPolicy") + [m for m in cluster if m["spec"]["tier"] == "Admin"]
        baseline = self._of("BaselineAdminNetworkPolicy") + [m for m in cluster if m not in admin]

        action = self._first_action(admin, pod, direction, peer, connection)
        if action not in (None, "Pass"):
            return action != "Deny"
        isolating = [m for m in self._of("NetworkPolicy") if self._isolates(m, pod, direction)]
        if isolating:
            return connection.source == connection.destination or any(
                self._rule_allows(m, rule, peer, connection)
                for m in isolating
                for rule in m["spec"].get(direction, [])
            )
        return self._first_action(baseline, pod, direction, peer, connection) != "Deny"

    def _isolates(self, policy, pod, direction):
        return (
            policy["metadata"]["namespace"] == pod["metadata"]["namespace"]
            and _selects(policy["spec"]["podSelector"], _labels(pod))
            and direction.capitalize() in policy["spec"]["policyTypes"]
        )

    def _rule_allows(self, policy, rule, peer, connection):
        peers, ports = rule.get("from") or rule.get("to"), rule.get("ports")
        return (not peers or any(self._is_peer(policy, each, peer) for each in peers)) and (
            not ports or any(self._is_port(each, connection) for each in ports)
        )

    def _is_peer(self, policy, entry, address):
        if block := entry.get("ipBlock"):
            return _within(address, [block["cidr"]]) and not _within(address, block.get("except", []))
        if not (pod := self._pod_at(address)):
            return False
        namespace = pod["metadata"]["namespace"]
        return _selects(entry.get("podSelector", {}), _labels(pod)) and (
            _selects(entry["namespaceSelector"], self._namespaces[namespace])
            if "namespaceSelector" in entry
            else namespace == policy["metadata"]["namespace"]
        )

    def _is_port(self, entry, connection):
        port = entry.get("port")
        if entry["protocol"] != connection.protocol:
            return False
        if isinstance(port, str):
            return self._is_named(port, connection)
        return port is None or port <= connection.port <= entry.get("endPort", port)

    def _first_action(self, policies, pod, direction, peer, connection):
        for policy in sorted(policies, key=lambda m: m["spec"].get("priority", 0)):
            if not self._holds_pod(policy["spec"]["subject"], pod):
                continue
            for rule in policy["spec"].get(direction, []):
                ports = rule.get("ports") or rule.get("protocols")
                if any(
                    self._is_cluster_peer(each, peer, connection) for each in rule.get("from") or rule["to"]
                ) and (not ports or any(self._is_cluster_port(each, connection) for each in ports)):
                    return rule["action"]
        return None

    def _holds_pod(self, entry, pod):
        namespace = self._namespaces[pod["metadata"]["namespace"]]
        if "namespaces" in entry:
            return _selects(entry["namespaces"], namespace)
        both = entry["pods"]
        return _selects(both["namespaceSelector"], namespace) and _selects(both["podSelector"], _labels(pod))

    def _is_cluster_peer(self, entry, address, connection):
        if "domainNames" in entry:
            names = self._looked_up.get((connection.source, address), ())
            return any(_has_name(written, name) for written in entry["domainNames"] for name in names)
        if "networks" in entry:
            return _within(address, entry["networks"])
        if "nodes" in entry:
            return bool(node := self._node_at(address)) and _selects(entry["nodes"], _labels(node))
        return bool(pod := self._pod_at(address)) and self._holds_pod(entry, pod)

    def _is_cluster_port(self, entry, connection):
        ((form, value),) = entry.items()
        if form in ("namedPort", "destinationNamedPort"):
            return self._is_named(value, connection)
        if form in ("portNumber", "portRange"):
            protocol, span = value["protocol"], value
        else:
            protocol, span = form.upper(), value["destinationPort"].get("range", value["destinationPort"])
        single = span.get("port") or span.get("number")
        return protocol == connection.protocol and (
            span.get("start", single) <= connection.port <= span.get("end", single)
        )

    def _is_named(self, name, connection):
        server = self._pod_at(connection.destination)
        wanted = {"name": name, "containerPort": connection.port, "protocol": connection.protocol}
        return bool(server) and any(wanted in each.get("ports", []) for each in server["spec"]["containers"])

    def _of(self, kind):
        return [m for m in self._manifests if m["kind"] == kind]

    def _pod_at(self, address):
        return next((m for m in self._of("Pod") if {"ip": address} in m["status"]["podIPs"]), None)

    def _node_at(self, address):
        owners = (
            m for m in self._of("Node") for each in m["status"]["addresses"] if each["address"] == address
        )
        return next(owners, None)


def _is_audited(manifest):
    return manifest["metadata"].get("annotations", {}).get("dataplane-agent/mode") == "audit"


def _has_name(written, name):
    wanted, labels = written.rstrip(".").lower().split("."), name.lower().split(".")
    if wanted[0] == "*":
        return len(labels) >= len(wanted) and labels[1 - len(wanted) :] == wanted[1:]
    return labels == wanted


def _labels(manifest):
    return manifest["metadata"].get("labels", {})


def _selects(selector, labels):
    def holds(expression):
        value, operator = labels.get(expression["key"]), expression["operator"]
        if operator in ("In", "NotIn"):
            return (value in expression["values"]) == (operator == "In")
        return (value is not None) == (operator == "Exists")

    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        map(holds, selector.get("matchExpressions", []))
    )


def _within(address, cidrs):
    return any(ip_address(address) in ip_network(cidr, strict=False) for cidr in cidrs)
