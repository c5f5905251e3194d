"""Setting pods up and tearing them down, as the container runtime asks."""

import logging
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from dataplane.addresses import Network, parse_address
from dataplane.cni.capabilities import parse_runtime_config
from dataplane.cni.install import PLUGIN_TYPE
from dataplane.cni.ipam import Assignments, Attachment, DamagedFileError, capacity
from dataplane.cni.node_pods import NodePods, PodProgrammer, is_present, logging_failure, unless_vanished
from dataplane.cni.pending_deletes import apply_pending_deletes
from dataplane.cni.protocol import (
    AttachmentKey,
    CniError,
    CniReply,
    CniRequest,
    Command,
    ErrorCode,
    add_result,
)
from dataplane.cni.rebuild import with_unrecorded
from dataplane.cni.renumbering import Renumbering
from dataplane.cni.upkeep import MAC_CHECKS_AFTER_ADD, MINIMUM_MTU, VethUpkeep
from dataplane.errors import DataplaneError
from dataplane.kernel.links import index_of
from dataplane.limits import Limits
from dataplane.node import host_end, veth
from dataplane.node.host_end import HostEnds, UnsupportedLinkError
from dataplane.node.pod_end import PodEnd
from dataplane.node.veth import UNKNOWN_NETNS, Netns, PortMapping, Veth

log = logging.getLogger(__name__)

_UNCONFIGURED = "the agent does not know this node's pod CIDR yet; try again later"


class AddressUsage(NamedTuple):
    """How many addresses of a pod CIDR are in use, and how many it has for pods."""

    used: int
    capacity: int


class Pods:
    """Carries out CNI calls, and keeps the records of this node's pods.

    Call `adopt` first, and every method from one thread, in the node's network namespace. New pods get a link
    of `link_kind`, or else a veth, and then `link_fault` says why.
    """

    def __init__(
        self, state_dir: Path, limits: Limits, programmer: PodProgrammer, link_kind: str = "veth"
    ) -> None:
        self._state_dir, self._link_kind = state_dir, link_kind
        self.link_fault: str | None = None
        self._node = NodePods(Assignments(state_dir, limits), programmer)
        self.upkeep, self.renumbering = VethUpkeep(self._node), Renumbering(self._node)
        self._pod_cidrs: tuple[Network, ...] = ()
        self._mtu = self._route_mtu = 0
        self._adopted = False

    def close(self) -> None:
        """Release the netlink socket. Pods keep working."""
        self._node.iproute.close()

    def adopt(self) -> None:
        """Take over the pods of an earlier agent. Raises if it was too new, or the backend fails."""
        try:
            self._node.assignments.load()
        except DamagedFileError as error:
            log.warning("%s", error)
        recorded = self._node.assignments.attachments.values()
        found = with_unrecorded(recorded)
        if rebuilt := sum(each not in recorded for each in found):
            log.warning("rebuilt the records of %d pod(s) from their links", rebuilt)
        self._node.assignments.restore(found)
        self._adopted = True
        self._release_departed()
        ends = HostEnds()
        for attachment in self._node.attachments():
            with unless_vanished(attachment):
                self._node.programmer.add_pod(attachment)
                self.upkeep.check_mac(attachment, 1)
                self.upkeep.repair_alias(attachment, ends)

    def configure(self, pod_cidrs: tuple[Network, ...], mtu: int, route_mtu: int = 0) -> None:
        """Set the pod CIDRs and MTUs. Running pods keep their addresses, and get the new MTUs.

        `mtu` is for their links, and `route_mtu`, if it is smaller, for their default routes.
        """
        route_mtu = route_mtu if route_mtu < mtu else 0
        if (pod_cidrs, mtu, route_mtu) == (self._pod_cidrs, self._mtu, self._route_mtu):
            return
        if len({cidr.version for cidr in pod_cidrs}) < len(pod_cidrs):
            raise DataplaneError(f"more than one pod CIDR of a family: {', '.join(map(str, pod_cidrs))}")
        for cidr in pod_cidrs:
            if not MINIMUM_MTU[cidr.version] <= mtu <= 65535:
                raise DataplaneError(
                    f"{cidr} needs an MTU of {MINIMUM_MTU[cidr.version]} to 65535, not {mtu}"
                )
        self._pod_cidrs, self._mtu, self._route_mtu = pod_cidrs, mtu, route_mtu
        self.renumbering.set_pod_cidrs(pod_cidrs)
        self.upkeep.set_mtus(mtu, route_mtu)

    def handle(self, request: CniRequest) -> CniReply:
        """Carry out one CNI call. A failure becomes an error reply."""
        try:
            return self._dispatch(request)
        except (DataplaneError, OSError) as error:
            reply = CniReply.failure(
                error.code if isinstance(error, CniError) else ErrorCode.INTERNAL, str(error)
            )
        # The shim and the runtime repeat such a call many times while the agent starts.
        waiting = reply.error is ErrorCode.TRY_AGAIN_LATER
        call = " ".join(filter(None, (request.command.value, request.pod_name or request.container_id)))
        log.log(logging.DEBUG if waiting else logging.WARNING, "CNI %s failed: %s", call, reply.message)
        return reply

    def maintain(self) -> None:
        """Release the pods that have gone, keep the state file, and follow pods' changed MACs.

        When all is well, this lists one folder and looks up each link.
        """
        if not self._adopted:
            return
        self._node.previous.expire()
        self._release_departed()
        if self._node.assignments.keep_file():
            log.warning("wrote the address assignments again, as their file was removed or changed")
        self.upkeep.follow_macs()

    @property
    def file_fault(self) -> str | None:
        """Why the state file could not be written, if it could not."""
        return self._node.assignments.fault

    def identify(
        self, attachment: Attachment, namespace: str, name: str, uid: str, ports: tuple[PortMapping, ...]
    ) -> None:
        """Give an attachment that `follows_pod` the name and host ports of its Pod object."""
        made = replace(attachment.veth, port_mappings=ports)
        known = replace(attachment, pod_namespace=namespace, pod_name=name, pod_uid=uid, veth=made)
        if known == attachment:
            return
        self._node.assignments.put(known)
        log.info("%s is %s", made.name, known)
        with logging_failure(f"program {known}"), unless_vanished(known):
            self._node.programmer.add_pod(known)
            self._node.set_alias(known)

    def attachments(self) -> list[Attachment]:
        """The attachments whose ADD has completed."""
        return self._node.attachments()

    def attachment_on(self, link: str) -> Attachment | None:
        """The attachment whose veth has this name on the node, even if it is still being made."""
        return next(
            (item for item in self._node.assignments.attachments.values() if item.veth.name == link), None
        )

    def address_usage(self) -> dict[int, AddressUsage]:
        """How full each pod CIDR is, by IP version. It counts our own pods only."""
        attachments = self._node.assignments.attachments.values()
        held = [parse_address(lease.address) for item in attachments for lease in item.reserved]
        return {
            cidr.version: AddressUsage(sum(address in cidr for address in held), capacity(cidr))
            for cidr in self._pod_cidrs
        }

    def _dispatch(self, request: CniRequest) -> CniReply:
        if not self._adopted:  # answering from empty state would lose a DEL, or overwrite the file
            message = "the agent has not read its address assignments; try again later"
            raise CniError(ErrorCode.TRY_AGAIN_LATER, message)
        match request.command:
            case Command.ADD:
                return CniReply(add_result(self._add(request).veth, request.config))
            case Command.DEL:
                self._delete(request)
            case Command.CHECK:
                self._check(request)
            case Command.GC:
                self._collect_garbage(request)
        return CniReply()

    def _add(self, request: CniRequest) -> Attachment:
        """Carry out an ADD: plan the attachment, record it and build it. A failure undoes it."""
        if not self._pod_cidrs:
            raise CniError(ErrorCode.TRY_AGAIN_LATER, _UNCONFIGURED)
        _require_waiting_runtime(request)
        namespace = _namespace_of(request)
        # An older pending DEL goes first. Applied later, it could undo this ADD.
        apply_pending_deletes(self._state_dir, self._mark_for_release)
        if existing := self.attachment_on(_link_name_of(request.key)):
            inode = existing.veth.netns.inode
            if not (existing.complete and existing.network and inode and is_present(existing)):
                self._release(existing)
            elif (existing.network, inode) == (request.config.name, namespace.inode):
                return existing  # the shim asks again when an agent died before it replied
            else:
                raise CniError(ErrorCode.INVALID_ENVIRONMENT, f"{existing} is already attached; DEL it first")
        with closing(PodEnd(namespace)) as pod:
            attachment = self._plan(request, namespace, pod)
            self._node.assignments.put(attachment)  # first, so that the next agent cleans up after a kill
            try:
                return self._build(request, attachment, pod)
            except BaseException:
                with logging_failure(f"undo {attachment}"):  # `maintain` tries again
                    self._release(attachment)
                raise

    def _plan(self, request: CniRequest, namespace: Netns, pod: PodEnd) -> Attachment:
        """Choose the new attachment's addresses, MACs and link name. Nothing is made for it yet."""
        runtime_config = parse_runtime_config(request.config.runtime_config)
        if pod.index_of(request.interface):
            raise CniError(ErrorCode.INVALID_ENVIRONMENT, f"the pod already has a link {request.interface}")
        name = _link_name_of(request.key)
        if index_of(name):
            raise DataplaneError(f"the node already has a link {name}, of which the agent has no record")
        metrics = pod.unused_metrics()
        try:
            leases = self._node.choose_leases(self._pod_cidrs, metrics)
        except CniError:
            self._release_departed()  # the CIDR may only seem full
            self._node.previous.expire()
            leases = self._node.choose_leases(self._pod_cidrs, metrics)
        planned = Veth(
            name,
            request.interface,
            namespace,
            host_mac=veth.random_mac(),
            pod_mac=veth.random_mac(),
            mtu=self._mtu,
            route_mtu=self._route_mtu,
            leases=leases,
            port_mappings=runtime_config.port_mappings,
            ingress=runtime_config.ingress,
            egress=runtime_config.egress,
        )
        return Attachment(
            request.config.name,
            request.container_id,
            request.pod_namespace,
            request.pod_name,
            planned,
            pod_uid=request.pod_uid,
        )

    def _build(self, request: CniRequest, planned: Attachment, pod: PodEnd) -> Attachment:
        """Make the veth, program the datapath, and only then bring the two ends up."""
        made = self._create(planned.veth)
        self.upkeep.write_gso_limits(made, pod)
        # Both ends are down, so nothing escapes policy.
        self._node.programmer.add_pod(replace(planned, veth=made))
        self._node.previous.announce(made)
        host_end.configure_host_end(self._node.iproute, made)
        pod.configure(made)
        _require_waiting_runtime(request)
        attachment = replace(planned, veth=made, complete=True)
        self._node.set_alias(attachment)
        self._node.assignments.put(attachment)
        self.upkeep.check_mac(attachment, MAC_CHECKS_AFTER_ADD)
        log.info(
            "added %s: %s on %s", attachment, ", ".join(lease.address for lease in made.leases), made.name
        )
        return attachment

    def _create(self, planned: Veth) -> Veth:
        try:
            return host_end.create(planned, self._link_kind)
        except UnsupportedLinkError as error:
            made = host_end.create(planned, "veth")
            self.link_fault = f"--pod-link {self._link_kind}: {error}, so pods get a veth"
            return made

    def _find(self, request: CniRequest) -> Attachment | None:
        attachment = self.attachment_on(_link_name_of(request.key))
        return attachment if attachment and attachment.network in (request.config.name, "") else None

    def _delete(self, request: CniRequest) -> None:
        if attachment := self._find(request):
            self._release(attachment)

    def _mark_for_release(self, request: CniRequest) -> None:
        """Mark a pending DEL's pod for `_release_departed`, so a failed release holds up no other DEL."""
        if attachment := self._find(request):
            self._node.assignments.put(replace(attachment, complete=False))

    def _release(self, attachment: Attachment) -> None:
        """Remove a pod's veth and all else that it has.

        The record goes last, so whatever fails or is killed before that is done again.
        """
        made = replace(attachment.veth, ifindex=attachment.veth.ifindex or index_of(attachment.veth.name))
        if made != attachment.veth:
            self._node.assignments.put(replace(attachment, veth=made))  # a second try could not look it up
        host_end.delete(self._node.iproute, made)
        if made.ifindex:
            self._node.programmer.remove_pod(replace(attachment, veth=made))
        self._node.previous.withdraw(made)
        if any(lease.metric for lease in made.leases) and made.netns.is_reachable():
            with closing(PodEnd(made.netns)) as pod:
                pod.remove_rules(made.leases)
        self._node.assignments.remove(attachment.key)
        self.renumbering.forget(attachment)
        log.info("removed %s", attachment)

    def _release_departed(self) -> None:
        """Release the attachments that are incomplete, have a pending DEL, or have lost their veth.

        A veth ends with its pod's namespace, so its absence shows a pod that vanished without DEL.
        """
        with logging_failure("apply the pending DELs"):
            apply_pending_deletes(self._state_dir, self._mark_for_release)
        for attachment in self._node.assignments.attachments.values():
            if not (attachment.complete and is_present(attachment)):
                with logging_failure(f"remove {attachment}"):
                    self._release(attachment)

    def _check(self, request: CniRequest) -> None:
        attachment = self._find(request)
        if attachment is None or not attachment.complete:
            message = f"container {request.container_id} has no {request.interface} from this network"
            raise CniError(ErrorCode.UNKNOWN_CONTAINER, message)
        namespace = _namespace_of(request)
        if attachment.veth.netns != UNKNOWN_NETNS and namespace.inode != attachment.veth.netns.inode:
            raise CniError(ErrorCode.CHECK_FAILED, f"{attachment} is in another network namespace")
        with closing(PodEnd(namespace)) as pod:
            fault = pod.find_fault(attachment.veth) or HostEnds().find_fault(attachment.veth)
        if attachment in self.renumbering.stranded():
            fault = f"{attachment} was given its address from a pod CIDR that this node no longer has"
        if fault:
            raise CniError(ErrorCode.CHECK_FAILED, fault)

    def _collect_garbage(self, request: CniRequest) -> None:
        """Carry out a GC: release this network's attachments that the runtime does not list."""
        self._release_departed()
        if (keep := request.config.keys_to_keep()) is None:
            return
        failures, wanted = [], set(map(_link_name_of, keep))
        for attachment in self._node.attachments():
            if _network_of(attachment) == request.config.name and attachment.veth.name not in wanted:
                try:
                    self._release(attachment)
                except (DataplaneError, OSError) as error:
                    failures.append(f"{attachment}: {error}")
        if failures:
            raise DataplaneError(f"cannot remove {'; '.join(failures)}")


def _link_name_of(key: AttachmentKey) -> str:
    """The name of an attachment's veth, which identifies it even where the container's id was lost."""
    return veth.veth_name(key.container_id, key.interface)


def _network_of(attachment: Attachment) -> str | None:
    """An attachment's network. If that was lost, a pod's primary interface is taken to be on ours."""
    is_primary = not any(lease.metric for lease in attachment.veth.leases)
    return attachment.network or (PLUGIN_TYPE if is_primary else None)


def _namespace_of(request: CniRequest) -> Netns:
    try:
        return Netns.of_pod(request.netns)
    except DataplaneError as error:
        raise CniError(ErrorCode.INVALID_ENVIRONMENT, f"CNI_NETNS: {error}") from error


def _require_waiting_runtime(request: CniRequest) -> None:
    """Fail an ADD that has timed out. The runtime has counted it as failed, so it must leave nothing."""
    if request.is_abandoned():
        raise CniError(ErrorCode.TRY_AGAIN_LATER, "the runtime stopped waiting")
