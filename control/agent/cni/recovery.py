"""Running pods whose record was lost, or whose addresses are no longer this node's."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import suppress

import msgspec

from control.agent.startup.options import Options
from control.model.names import Name
from control.model.objects import Changes, ObjectKey, Pod
from dataplane.addresses import Address, parse_address
from dataplane.cni.capabilities import parse_runtime_config
from dataplane.cni.install import has_capability
from dataplane.cni.ipam import Attachment
from dataplane.cni.pods import Pods
from dataplane.cni.protocol import CniError
from dataplane.errors import DataplaneError
from dataplane.node.network import NodeNetwork
from dataplane.node.veth import PortMapping
from dataplane.problems import Problems, some_of
from dataplane.state import Peer

log = logging.getLogger(__name__)


class PodRecovery:
    """Names the pods whose record was lost by their Pod objects, and helps stranded pods.

    A pod is stranded if its address is of a pod CIDR that the Node no longer has. `replace_pods` is told of
    all stranded pods whenever they change.
    """

    def __init__(
        self,
        options: Options,
        pods: Pods,
        network: NodeNetwork,
        problems: Problems,
        replace_pods: Callable[[Mapping[Name, Set[Address]]], None],
    ) -> None:
        self._pods, self._network, self._problems, self._replace_pods = pods, network, problems, replace_pods
        self._node_name, self._cni_conf_dir = options.node_name, options.cni_conf_dir
        self._objects: dict[ObjectKey, Pod] = {}  # of this node
        self._stranded: dict[Name, set[Address]] = {}

    def apply(self, changes: Changes) -> None:
        is_concerned = False
        for key, item in changes.items():
            if isinstance(item, Pod) and self._may_be_attached(item):
                self._objects[key], is_concerned = item, True
            elif key.kind is Pod:
                is_concerned |= self._objects.pop(key, None) is not None
        if is_concerned:
            self.identify()

    def identify(self) -> None:
        """Match each pod without a record to the newest Pod that shows its address.

        A pod that outlives its Pod keeps its name.
        """
        if not (following := [each for each in self._pods.attachments() if each.follows_pod]):
            self._problems.clear("unknown pods")
            return
        by_age = sorted(self._objects.values(), key=lambda pod: pod.metadata.creation_timestamp or "")
        owners = {address: pod for pod in by_age for address in _addresses_of(pod)}
        opens_host_ports = has_capability(self._cni_conf_dir, "portMappings")
        for attachment in following:
            if pod := next(filter(None, map(owners.get, _known_addresses(attachment))), None):
                ports = _host_ports(pod) if opens_host_ports else ()
                self._pods.identify(
                    attachment, pod.metadata.namespace, pod.metadata.name, pod.metadata.uid or "", ports
                )
        self._report_unknown()

    def maintain(self) -> None:
        self._report_unknown()
        fault = self._pods.file_fault
        advice = "Pods still start, but mend this before a rollback: an earlier release would not know them"
        self._problems.set("state file", *([f"{fault}. {advice}"] if fault else []))
        self._problems.set("stranded pods", *self._help_stranded(self._network.peers.values()))

    def _may_be_attached(self, pod: Pod) -> bool:
        is_running = not pod.spec.host_network and pod.status.phase not in ("Succeeded", "Failed")
        return pod.spec.node_name in (None, "", self._node_name) and is_running

    def _report_unknown(self) -> None:
        unknown = [each for each in self._pods.attachments() if not each.is_identified]
        line = (
            f"the record of {len(unknown)} pod(s) was lost, and no Pod of this node is known to have their "
            f"addresses yet, so every policy counts against them: {some_of(map(_first_address, unknown))}"
        )
        self._problems.set("unknown pods", *([line] if unknown else []))

    def _help_stranded(self, peers: Iterable[Peer]) -> Iterator[str]:
        """Give each stranded pod an address of the present pod CIDRs. Yields what is still wrong."""
        if stranded := self._pods.renumbering.stranded():
            others_cidrs = [cidr for peer in peers for cidr in peer.pod_cidrs]
            for attachment in stranded:
                try:
                    self._pods.renumbering.renumber(attachment, others_cidrs)
                except (DataplaneError, OSError) as error:
                    yield f"cannot give {attachment} an address of this Node's pod CIDRs: {error}"
        if stranded := self._pods.renumbering.stranded():
            yield (
                f"{len(stranded)} pod(s) are known by addresses of a pod CIDR that this Node no longer has, "
                f"so other nodes cannot reach them until they are made again: {some_of(stranded)}"
            )
        named: dict[Name, set[Address]] = {}
        for each in stranded:
            if each.pod_name:
                named.setdefault(Name(each.pod_namespace, each.pod_name), set()).update(
                    _known_addresses(each)
                )
        if named != self._stranded:
            self._stranded = named
            self._replace_pods(named)


def _known_addresses(attachment: Attachment) -> list[Address]:
    """The addresses that the kubelet knows. Those added later may be other Pods' if the pod CIDR is wrong."""
    return [parse_address(lease.address) for lease in attachment.reported_leases]


def _first_address(attachment: Attachment) -> str:
    return attachment.veth.leases[0].address if attachment.veth.leases else attachment.veth.name


def _addresses_of(pod: Pod) -> Iterator[Address]:
    for text in {pod.status.pod_ip, *(each.ip for each in pod.status.pod_ips or ())}:
        with suppress(ValueError):  # the model reports it
            yield parse_address(text or "")


def _host_ports(pod: Pod) -> tuple[PortMapping, ...]:
    """The host ports that the kubelet would ask for, which leaves out those of init containers."""
    ports = [port for each in pod.spec.containers or () for port in each.ports or () if port.host_port]
    listed = [{key: value for key, value in msgspec.to_builtins(port).items() if value} for port in ports]
    try:
        return parse_runtime_config({"portMappings": listed}).port_mappings
    except CniError as error:
        log.warning(
            "the host ports of pod %s/%s stay closed: %s", pod.metadata.namespace, pod.metadata.name, error
        )
        return ()
