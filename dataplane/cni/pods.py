"""Setting pods up and tearing them down, as the container runtime asks."""

import itertools
import logging
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Protocol

from msgspec.structs import replace
from pyroute2 import IPRoute

from dataplane.addresses import Network, gateway_of, parse_address
from dataplane.cni.capabilities import parse_runtime_config
from dataplane.cni.install import PLUGIN_TYPE
from dataplane.cni.ipam import Assignments, Attachment, DamagedFileError, capacity, is_within, leases_to_keep
from dataplane.cni.link_alias import alias_of
from dataplane.cni.previous_cni import PreviousPods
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
from dataplane.cni.server import apply_pending_deletes
from dataplane.errors import DataplaneError
from dataplane.kernel import rtnl_read
from dataplane.kernel.links import index_of
from dataplane.limits import Limits
from dataplane.node import host_end, veth
from dataplane.node.host_end import HostEnds
from dataplane.node.pod_end import PodEnd
from dataplane.node.veth import UNKNOWN_NETNS, Lease, Netns, PortMapping, Veth
from dataplane.problems import printable

log = logging.getLogger(__name__)

_MINIMUM_MTU = {4: 68, 6: 1280}
# A chained plugin may change the pod's MAC just after ADD, and the node gets no event of that.
_MAC_CHECKS = 3
_ROUNDS_BETWEEN_MAC_SCANS = 15  # for later changes, which are rare
_UNCONFIGURED = "the agent does not know this node's pod CIDR yet; try again later"


class AddressUsage(NamedTuple):
    """How many addresses of a pod CIDR are in use, and how many it has for pods."""

    used: int
    capacity: int


class PodProgrammer(Protocol):
    """The part of the agent that puts a pod into the datapath, with its policy and host ports."""

    def add_pod(self, pod: Attachment) -> None:
        """Carry this pod's traffic from now on. Repeating it repairs what is missing."""

    def remove_pod(self, pod: Attachment) -> None:
        """Forget the pod, whose veth may be gone already, and end its flows."""


class Pods:
    """Carries out CNI calls, and keeps the veths and records of this node's pods in repair.

    Call `adopt` first, and every method from one thread, in the node's network namespace.
    """

    def __init__(self, state_dir: Path, limits: Limits, programmer: PodProgrammer) -> None:
        self._state_dir = state_dir
        self._programmer = programmer
        self._assignments = Assignments(state_dir, limits)
        self._previous = PreviousPods()
        self._pod_cidrs: tuple[Network, ...] = ()
        self._mtu = self._route_mtu = 0
        self._adopted = False
        self._mac_checks_left: dict[AttachmentKey, int] = {}
        self._rounds = itertools.count(1)
        self._stranded: set[AttachmentKey] = set()
        self._renumbered: set[AttachmentKey] = set()  # by this process; an earlier one may have died halfway

    @cached_property
    def _node(self) -> IPRoute:
        return IPRoute()  # made on first use, because it belongs to the thread that makes it

    def close(self) -> None:
        """Release the netlink socket. Pods keep working."""
        self._node.close()

    def adopt(self) -> None:
        """Take over the pods of an earlier agent. Raises if it was too new, or the backend fails."""
        try:
            self._assignments.load()
        except DamagedFileError as error:
            log.warning("%s", error)
        recorded = self._assignments.attachments.values()
        found = with_unrecorded(recorded)
        if rebuilt := sum(each not in recorded for each in found):
            log.warning("rebuilt the records of %d pod(s) from their links", rebuilt)
        self._assignments.restore(found)
        self._adopted = True
        self._release_departed()
        ends = HostEnds()
        for attachment in self.attachments():
            with _unless_vanished(attachment):
                self._programmer.add_pod(attachment)
                self._mac_checks_left[attachment.key] = 1
                self._repair_alias(attachment, ends)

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
            if not _MINIMUM_MTU[cidr.version] <= mtu <= 65535:
                raise DataplaneError(
                    f"{cidr} needs an MTU of {_MINIMUM_MTU[cidr.version]} to 65535, not {mtu}"
                )
        self._pod_cidrs, self._mtu, self._route_mtu = pod_cidrs, mtu, route_mtu
        self._stranded = {each.key for each in self.attachments() if self._is_stranded(each)}
        for attachment in self.attachments():
            if (attachment.veth.mtu, attachment.veth.route_mtu) != (mtu, route_mtu):
                with _logging_failure(f"change the MTU of {attachment}"):
                    self._change_mtu(attachment)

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
        self._previous.expire()
        self._release_departed()
        if self._assignments.keep_file():
            log.warning("wrote the address assignments again, as their file was removed or changed")
        due, self._mac_checks_left = self._mac_checks_left, {}
        if next(self._rounds) % _ROUNDS_BETWEEN_MAC_SCANS == 0:
            with _logging_failure("read the pods' MACs"):
                due = dict.fromkeys(self._with_changed_macs(), 1) | due
        for attachment in self.attachments():
            if left := due.get(attachment.key):
                self._mac_checks_left[attachment.key] = left - 1
                if attachment.veth.netns.is_reachable():
                    with _logging_failure(f"follow the MAC of {attachment}"), _unless_vanished(attachment):
                        self._follow_mac(attachment)

    def repair(self) -> None:
        """Put back what someone removed from the node's ends of the veths."""
        if not (attachments := self.attachments()):
            return
        with _logging_failure("repair the pods' veths"):
            ends = HostEnds()
            for attachment in attachments:
                with _logging_failure(f"repair {attachment}"), _unless_vanished(attachment):
                    if (fault := ends.find_fault(attachment.veth)) and _is_present(attachment):
                        host_end.configure_host_end(self._node, attachment.veth)
                        log.warning("repaired %s: %s", attachment, fault)
                    self._repair_alias(attachment, ends)

    @property
    def file_fault(self) -> str | None:
        """Why the state file could not be written, if it could not."""
        return self._assignments.fault

    def identify(
        self, attachment: Attachment, namespace: str, name: str, uid: str, ports: tuple[PortMapping, ...]
    ) -> None:
        """Give an attachment that `follows_pod` the name and host ports of its Pod object."""
        made = replace(attachment.veth, port_mappings=ports)
        known = replace(attachment, pod_namespace=namespace, pod_name=name, pod_uid=uid, veth=made)
        if known == attachment:
            return
        self._assignments.put(known)
        log.info("%s is %s", made.name, known)
        with _logging_failure(f"program {known}"), _unless_vanished(known):
            self._programmer.add_pod(known)
            self._set_alias(known)

    def stranded(self) -> list[Attachment]:
        """The attachments whose first addresses are from pod CIDRs that this node no longer has."""
        attachments = self._assignments.attachments
        return [attachments[key] for key in self._stranded if attachments[key].complete]

    def renumber(self, attachment: Attachment, others_cidrs: Collection[Network]) -> None:
        """Give a stranded pod addresses from this node's pod CIDRs.

        It keeps its first addresses too, unless they lie in `others_cidrs`, the pod CIDRs of other nodes.
        """
        held, firsts = attachment.veth.leases, attachment.reported_leases
        kept = leases_to_keep(attachment, self._pod_cidrs, others_cidrs)
        metrics = {lease.version: lease.metric for lease in firsts}
        lacking = [
            cidr
            for cidr in self._pod_cidrs
            if cidr.version in metrics and not any(is_within(lease, [cidr]) for lease in kept)
        ]
        if tuple(kept) == held and not lacking and attachment.key in self._renumbered:
            return
        with closing(PodEnd(attachment.veth.netns)) as pod:
            added = self._choose_leases(lacking, metrics)
            made = replace(attachment.veth, leases=(*kept, *added))
            dropped = [lease for lease in held if lease not in kept]
            # Each address is on record for as long as the pod may have it.
            interim = replace(
                attachment, veth=replace(made, leases=(*dropped, *made.leases)), first_leases=firsts
            )
            self._assignments.put(interim)
            self._renumbered.discard(attachment.key)
            self._set_alias(interim)
            self._programmer.add_pod(replace(interim, veth=made))
            host_end.configure_host_end(self._node, made)
            pod.renumber(made, dropped)
            host_end.withdraw_leases(made, dropped)
        changed = replace(attachment, veth=made, first_leases=() if made.leases == firsts else firsts)
        self._assignments.put(changed)
        self._set_alias(changed)
        self._renumbered.add(changed.key)
        if not self._is_stranded(changed):
            self._stranded.discard(changed.key)
        log.info("%s now has %s", changed, ", ".join(lease.address for lease in made.leases))

    def _is_stranded(self, attachment: Attachment) -> bool:
        leases = attachment.veth.leases if self._pod_cidrs else ()
        return bool(attachment.first_leases) or not all(is_within(lease, self._pod_cidrs) for lease in leases)

    def attachments(self) -> list[Attachment]:
        """The attachments whose ADD has completed."""
        return [attachment for attachment in self._assignments.attachments.values() if attachment.complete]

    def attachment_on(self, link: str) -> Attachment | None:
        """The attachment whose veth has this name on the node, even if it is still being made."""
        return next((item for item in self._assignments.attachments.values() if item.veth.name == link), None)

    def address_usage(self) -> dict[int, AddressUsage]:
        """How full each pod CIDR is, by IP version. It counts our own pods only."""
        attachments = self._assignments.attachments.values()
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
            if not (existing.complete and existing.network and inode and _is_present(existing)):
                self._release(existing)
            elif (existing.network, inode) == (request.config.name, namespace.inode):
                return existing  # the shim asks again when an agent died before it replied
            else:
                raise CniError(ErrorCode.INVALID_ENVIRONMENT, f"{existing} is already attached; DEL it first")
        with closing(PodEnd(namespace)) as pod:
            attachment = self._plan(request, namespace, pod)
            self._assignments.put(attachment)  # first, so that the next agent cleans up after a kill
            try:
                return self._build(request, attachment, pod)
            except BaseException:
                with _logging_failure(f"undo {attachment}"):  # `maintain` tries again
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
            leases = self._choose_leases(self._pod_cidrs, metrics)
        except CniError:
            self._release_departed()  # the CIDR may only seem full
            self._previous.expire()
            leases = self._choose_leases(self._pod_cidrs, metrics)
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

    def _choose_leases(self, cidrs: Collection[Network], metrics: dict[int, int]) -> tuple[Lease, ...]:
        self._previous.scan({attachment.veth.name for attachment in self._assignments.attachments.values()})
        return tuple(
            Lease(
                str(self._assignments.choose(cidr, self._previous.holds)),
                str(gateway_of(cidr)),
                metrics[cidr.version],
            )
            for cidr in cidrs
        )

    def _build(self, request: CniRequest, planned: Attachment, pod: PodEnd) -> Attachment:
        """Make the veth, program the datapath, and only then bring the two ends up."""
        made = host_end.create(self._node, planned.veth)
        self._programmer.add_pod(replace(planned, veth=made))  # both ends are down, so nothing escapes policy
        self._previous.announce(made)
        host_end.configure_host_end(self._node, made)
        pod.configure(made)
        _require_waiting_runtime(request)
        attachment = replace(planned, veth=made, complete=True)
        self._set_alias(attachment)
        self._assignments.put(attachment)
        self._mac_checks_left[attachment.key] = _MAC_CHECKS
        log.info(
            "added %s: %s on %s", attachment, ", ".join(lease.address for lease in made.leases), made.name
        )
        return attachment

    def _repair_alias(self, attachment: Attachment, ends: HostEnds) -> None:
        if ends.alias_of(attachment.veth) not in (None, alias_of(attachment)):
            self._set_alias(attachment)

    def _set_alias(self, attachment: Attachment) -> None:
        host_end.set_alias(self._node, attachment.veth, alias_of(attachment))

    def _find(self, request: CniRequest) -> Attachment | None:
        attachment = self.attachment_on(_link_name_of(request.key))
        return attachment if attachment and attachment.network in (request.config.name, "") else None

    def _delete(self, request: CniRequest) -> None:
        if attachment := self._find(request):
            self._release(attachment)

    def _mark_for_release(self, request: CniRequest) -> None:
        """Mark a pending DEL's pod for `_release_departed`, so a failed release holds up no other DEL."""
        if attachment := self._find(request):
            self._assignments.put(replace(attachment, complete=False))

    def _release(self, attachment: Attachment) -> None:
        """Remove a pod's veth and all else that it has.

        The record goes last, so whatever fails or is killed before that is done again.
        """
        made = replace(attachment.veth, ifindex=attachment.veth.ifindex or index_of(attachment.veth.name))
        if made != attachment.veth:
            self._assignments.put(replace(attachment, veth=made))  # a second try could not look it up
        host_end.delete(self._node, made)
        if made.ifindex:
            self._programmer.remove_pod(replace(attachment, veth=made))
        self._previous.withdraw(made)
        if any(lease.metric for lease in made.leases) and made.netns.is_reachable():
            with closing(PodEnd(made.netns)) as pod:
                pod.remove_rules(made.leases)
        self._assignments.remove(attachment.key)
        self._stranded.discard(attachment.key)
        self._renumbered.discard(attachment.key)
        log.info("removed %s", attachment)

    def _release_departed(self) -> None:
        """Release the attachments that are incomplete, have a pending DEL, or have lost their veth.

        A veth ends with its pod's namespace, so its absence shows a pod that vanished without DEL.
        """
        with _logging_failure("apply the pending DELs"):
            apply_pending_deletes(self._state_dir, self._mark_for_release)
        for attachment in self._assignments.attachments.values():
            if not (attachment.complete and _is_present(attachment)):
                with _logging_failure(f"remove {attachment}"):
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
        if attachment.key in self._stranded:
            fault = f"{attachment} was given its address from a pod CIDR that this node no longer has"
        if fault:
            raise CniError(ErrorCode.CHECK_FAILED, fault)

    def _collect_garbage(self, request: CniRequest) -> None:
        """Carry out a GC: release this network's attachments that the runtime does not list."""
        self._release_departed()
        if (keep := request.config.keys_to_keep()) is None:
            return
        failures, wanted = [], set(map(_link_name_of, keep))
        for attachment in self.attachments():
            if _network_of(attachment) == request.config.name and attachment.veth.name not in wanted:
                try:
                    self._release(attachment)
                except (DataplaneError, OSError) as error:
                    failures.append(f"{attachment}: {error}")
        if failures:
            raise DataplaneError(f"cannot remove {'; '.join(failures)}")

    def _change_mtu(self, attachment: Attachment) -> None:
        changed = replace(attachment.veth, mtu=self._mtu, route_mtu=self._route_mtu)
        if changed.has_ipv6 and changed.mtu < _MINIMUM_MTU[6]:
            raise DataplaneError(f"an MTU of {changed.mtu} would take away its IPv6 address")
        with closing(PodEnd(changed.netns)) as pod:
            pod.set_mtu(changed)
        host_end.configure_host_end(self._node, changed)
        self._assignments.put(replace(attachment, veth=changed))

    def _with_changed_macs(self) -> Iterator[AttachmentKey]:
        links = rtnl_read.links()
        for attachment in self.attachments():
            link = links.get(attachment.veth.ifindex)
            if link and rtnl_read.peer_mac(link) not in (None, attachment.veth.pod_mac):
                yield attachment.key

    def _follow_mac(self, attachment: Attachment) -> None:
        """If the pod's end has another MAC than its record, update the datapath, neighbours and record."""
        with closing(PodEnd(attachment.veth.netns)) as pod:
            changed = replace(attachment.veth, pod_mac=pod.read_mac(attachment.veth))
            if changed == attachment.veth:
                return
            self._programmer.add_pod(replace(attachment, veth=changed))
            host_end.configure_host_end(self._node, changed)
            pod.set_gateway_neighbours(changed, pod.index_of(changed.interface))  # a new MAC flushed them
        self._assignments.put(replace(attachment, veth=changed))
        log.info("%s now has the MAC %s", attachment, changed.pod_mac)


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


def _is_present(attachment: Attachment) -> bool:
    return index_of(attachment.veth.name) == attachment.veth.ifindex


@contextmanager
def _logging_failure(action: str) -> Iterator[None]:
    """Log a failure and go on, since one pod's trouble must not stop the work on the others."""
    try:
        yield
    except (DataplaneError, OSError) as error:
        log.warning("could not %s: %s", action, printable(str(error)))


@contextmanager
def _unless_vanished(attachment: Attachment) -> Iterator[None]:
    """Ignore a failure if the pod's veth has gone. That can happen at any time; `maintain` releases it."""
    try:
        yield
    except (DataplaneError, OSError):
        if _is_present(attachment):
            raise
