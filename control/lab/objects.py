"""Builders of Kubernetes objects, as dicts that both a manifest file and the API server accept."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dataplane.addresses import parse_address

Manifest = dict[str, Any]

Port = int | Mapping[str, Any]
"""A port as Kubernetes writes it, or a number, which stands for that port under TCP and UDP."""


def node(name: str, addresses: Sequence[str], pod_cidrs: Sequence[str]) -> Manifest:
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name},
        "spec": {"podCIDR": pod_cidrs[0], "podCIDRs": list(pod_cidrs)} if pod_cidrs else {},
        "status": {"addresses": [{"type": "InternalIP", "address": address} for address in addresses]},
    }


def pod(
    name: str,
    node_name: str,
    addresses: Sequence[str],
    namespace: str = "default",
    labels: Mapping[str, str] | None = None,
    *,
    ports: Iterable[Manifest] = (),
    annotations: Mapping[str, str] | None = None,
    controller: str | None = None,
) -> Manifest:
    """A pod that runs and is ready. `ports` are its container's, and `controller` is like `Job/backup`."""
    declared = {"ports": listed} if (listed := list(ports)) else {}
    optional: Manifest = {"annotations": dict(annotations)} if annotations else {}
    if controller:
        kind, _, owner = controller.partition("/")
        reference = {"apiVersion": "apps/v1", "kind": kind, "name": owner, "uid": owner, "controller": True}
        optional["ownerReferences"] = [reference]
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": namespace, "labels": dict(labels or {}), **optional},
        "spec": {"nodeName": node_name, "containers": [{"name": "main", "image": "none", **declared}]},
        "status": {
            "phase": "Running",
            "conditions": [{"type": "Ready", "status": "True"}],
            "podIP": addresses[0],
            "podIPs": [{"ip": address} for address in addresses],
        },
    }


def service(
    name: str, cluster_ips: Sequence[str], ports: Iterable[Port], *, namespace: str = "default", **spec: Any
) -> Manifest:
    """A Service. `spec` adds fields under their Kubernetes names, such as `selector`."""
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": name, "namespace": namespace},
        "spec": {
            "clusterIP": cluster_ips[0],
            "clusterIPs": list(cluster_ips),
            "ipFamilies": [f"IPv{parse_address(ip).version}" for ip in cluster_ips if ip != "None"],
            "ipFamilyPolicy": "RequireDualStack" if len(cluster_ips) > 1 else "SingleStack",
            "ports": _spelled_out(ports),
            **spec,
        },
    }


def endpoint_slice(
    service_name: str,
    family: int,
    endpoints: Iterable[str | Mapping[str, Any]],
    ports: Iterable[Port],
    *,
    namespace: str = "default",
    name: str | None = None,
) -> Manifest:
    """An EndpointSlice. An endpoint is as Kubernetes writes it, or the address of one that is ready."""
    return {
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {
            "name": name or f"{service_name}-ipv{family}",
            "namespace": namespace,
            "labels": {"kubernetes.io/service-name": service_name},
        },
        "addressType": f"IPv{family}",
        "endpoints": [endpoint(item) if isinstance(item, str) else dict(item) for item in endpoints],
        "ports": _spelled_out(ports),
    }


def endpoint(address: str, node_name: str | None = None, **conditions: bool) -> Manifest:
    placement = {"nodeName": node_name} if node_name else {}
    return {"addresses": [address], "conditions": {"ready": True, **conditions}, **placement}


def namespace(name: str, labels: Mapping[str, str] | None = None) -> Manifest:
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": dict(labels or {})}}


def network_policy(
    name: str, labels: Mapping[str, str] | None = None, *, namespace: str = "default", **spec: Any
) -> Manifest:
    """A NetworkPolicy for the pods with these labels. `spec` adds fields, such as `ingress`."""
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"name": name, "namespace": namespace},
        "spec": {"podSelector": {"matchLabels": dict(labels or {})}, **spec},
    }


def multi_network_policy(
    name: str,
    networks: str,
    labels: Mapping[str, str] | None = None,
    *,
    namespace: str = "default",
    **spec: Any,
) -> Manifest:
    policy = network_policy(name, labels, namespace=namespace, **spec)
    policy["metadata"]["annotations"] = {"k8s.v1.cni.cncf.io/policy-for": networks}
    return policy | {"apiVersion": "k8s.cni.cncf.io/v1beta1", "kind": "MultiNetworkPolicy"}


def definition(plural: str, example: Manifest, *versions: str) -> Manifest:
    """A CRD that takes any fields, and serves the example's version unless it is given others."""
    group, _, own = example["apiVersion"].partition("/")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    approval = {"api-approved.kubernetes.io": "unapproved, for a lab"}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}", "annotations": approval},
        "spec": {
            "group": group,
            "scope": "Namespaced" if "namespace" in example["metadata"] else "Cluster",
            "names": {"plural": plural, "kind": example["kind"]},
            "versions": [
                {
                    "name": name,
                    "served": name in (versions or [own]),
                    "storage": name == own,
                    "schema": schema,
                }
                for name in sorted({own, *versions})
            ],
        },
    }


def admin_policy(name: str, priority: int, **spec: Any) -> Manifest:
    """An AdminNetworkPolicy. Like the next two kinds, it is for all pods unless `spec` has a `subject`."""
    return _cluster_wide("v1alpha1", "AdminNetworkPolicy", name, {"priority": priority, **spec})


def baseline_policy(**spec: Any) -> Manifest:
    return _cluster_wide("v1alpha1", "BaselineAdminNetworkPolicy", "default", spec)


def cluster_policy(name: str, tier: str, priority: int, **spec: Any) -> Manifest:
    return _cluster_wide(
        "v1alpha2", "ClusterNetworkPolicy", name, {"tier": tier, "priority": priority, **spec}
    )


def _cluster_wide(version: str, kind: str, name: str, spec: Manifest) -> Manifest:
    return {
        "apiVersion": f"policy.networking.k8s.io/{version}",
        "kind": kind,
        "metadata": {"name": name},
        "spec": {"subject": {"namespaces": {}}, **spec},
    }


def tcp_and_udp(port: int, **fields: Any) -> list[Manifest]:
    """One port under both protocols.

    They are named "tcp" and "udp", so that a Service's pair matches a slice's pair of any number.
    """
    return [{"name": name, "protocol": name.upper(), "port": port, **fields} for name in ("tcp", "udp")]


def _spelled_out(ports: Iterable[Port]) -> list[Manifest]:
    return [entry for port in ports for entry in (tcp_and_udp(port) if isinstance(port, int) else [{**port}])]
