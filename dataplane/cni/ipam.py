"""Which pod has which address, kept in one file that outlives the agent."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path

import msgspec

from dataplane import files
from dataplane.addresses import Address, Network, gateway_of, parse_address
from dataplane.cni.protocol import AttachmentKey, CniError, ErrorCode
from dataplane.errors import DataplaneError
from dataplane.files import write_atomically
from dataplane.limits import Limits
from dataplane.node.veth import Lease, Veth
from dataplane.problems import printable
from dataplane.state import PodLink

STATE_FILE = "ipam.json"
STATE_VERSION = 1


class DamagedFileError(DataplaneError):
    """The file of assignments cannot be read, so they must be rebuilt from the pods' links."""


class Attachment(msgspec.Struct, frozen=True, rename="camel"):
    """One interface of one pod. It is recorded before it is made, and removed unless it is `complete`.

    One that was rebuilt from the kernel may lack its `network`, and then has its link's name as its
    `container_id`. If it `follows_pod`, its name and host ports are taken from the Pod object that has its
    address. After a renumbering, `first_leases` are those that the runtime was told at ADD.
    """

    network: str
    container_id: str
    pod_namespace: str
    pod_name: str
    veth: Veth
    complete: bool = False
    pod_uid: str = ""
    follows_pod: bool = False
    first_leases: tuple[Lease, ...] = ()

    @property
    def reported_leases(self) -> tuple[Lease, ...]:
        """The leases that ADD reported, which the Pod's status shows for the rest of its life."""
        firsts: dict[int, Lease] = {}
        for lease in self.reserved:
            firsts.setdefault(lease.version, lease)
        return tuple(firsts.values())

    @property
    def reserved(self) -> tuple[Lease, ...]:
        """The leases that no other pod may get."""
        return tuple(dict.fromkeys((*self.first_leases, *self.veth.leases)))

    @property
    def is_identified(self) -> bool:
        """Whether it is known which pod this belongs to."""
        return bool(self.pod_name) or not self.follows_pod

    @property
    def key(self) -> AttachmentKey:
        return AttachmentKey(self.container_id, self.interface)

    @property
    def interface(self) -> str:
        return self.veth.interface

    @property
    def netns(self) -> str:
        return self.veth.netns.path

    @property
    def link(self) -> PodLink:
        return self.veth.link

    def __str__(self) -> str:
        owner = f"pod {self.pod_namespace}/{self.pod_name}" if self.pod_name else self.container_id
        return f"{self.interface} of {owner}"


class _History(msgspec.Struct):
    """The allocator's memory for one family: the last address given out, and those freed, oldest first."""

    last: str | None = None
    freed: list[str] = []

    def taking(self, address: str) -> "_History":
        return _History(address, [each for each in self.freed if each != address])


class _State(files.Versioned):
    attachments: list[Attachment]
    ipv4: _History
    ipv6: _History


def capacity(cidr: Network) -> int:
    """The number of addresses for pods: all but the network address, the gateway and IPv4's broadcast."""
    return max(0, cidr.num_addresses - (3 if cidr.version == 4 else 2))


class Assignments:
    """The attachments of this node's pods, and the allocator of their addresses.

    Every change is in the file before its method returns, or else `fault` says why it is not.
    """

    def __init__(self, state_dir: Path, limits: Limits) -> None:
        self._path, self._limits = state_dir / STATE_FILE, limits
        self._attachments: dict[AttachmentKey, Attachment] = {}
        self._history = {4: _History(), 6: _History()}
        self._written: tuple[int, ...] | None = None
        self.fault: str | None = None

    @property
    def attachments(self) -> Mapping[AttachmentKey, Attachment]:
        """A snapshot of the attachments, which later changes do not alter."""
        return self._attachments

    def load(self) -> None:
        """Read the file. Raises DamagedFileError, or DataplaneError for a file of another version."""
        complaint = f"cannot use the address assignments in {self._path}"
        try:
            state = _decode(self._path.read_bytes())
        except FileNotFoundError:
            return
        except files.OtherVersionError as error:
            raise DataplaneError(
                f"{complaint}: {error}. Run the release that wrote it, or remove it, "
                "and the agent rebuilds it from the pods' links"
            ) from error
        except (OSError, ValueError, msgspec.DecodeError, RecursionError) as error:
            raise DamagedFileError(f"{complaint}: {printable(str(error))}") from error
        self._written = self._revision()
        self._attachments = {attachment.key: attachment for attachment in state.attachments}
        self._history = {4: state.ipv4, 6: state.ipv6}

    def choose(self, cidr: Network, is_foreign: Callable[[Address], bool]) -> Address:
        """Choose the address to give out next. It stays free until `put` records it.

        Unused addresses come first, and then those that were freed longest ago.
        """
        used = {lease.address for attachment in self._attachments.values() for lease in attachment.reserved}
        history = self._history[cidr.version]
        recently_used = used.union(history.freed)
        unused = (
            address for address in _round_robin(cidr, history.last) if str(address) not in recently_used
        )
        freed = (parse_address(text) for text in history.freed if text not in used)
        foreign = 0
        for address in chain(unused, (address for address in freed if is_assignable(address, cidr))):
            if not is_foreign(address):
                return address
            foreign += 1
        others = f", {foreign} of them by pods of another CNI or by the node" if foreign else ""
        raise CniError(
            ErrorCode.NO_FREE_ADDRESS,
            f"pod CIDR {cidr} is full: all {capacity(cidr)} addresses are held{others}",
        )

    def restore(self, attachments: Iterable[Attachment]) -> None:
        """Replace the loaded attachments with these, which were checked against the kernel."""
        restored, history = {each.key: each for each in attachments}, dict(self._history)
        if restored == self._attachments:
            return
        new = (each for key, each in restored.items() if key not in self._attachments)
        leases = (lease for each in new for lease in each.reserved)
        for lease in sorted(leases, key=lambda lease: int(parse_address(lease.address))):
            history[lease.version] = history[lease.version].taking(lease.address)
        self._commit(restored, history)

    def keep_file(self) -> bool:
        """Write the file again if need be. True if someone had removed or changed it."""
        was_changed = not self.fault and self._revision() != self._written
        if self.fault or was_changed:
            self._commit(self._attachments, self._history)
        return was_changed

    def put(self, attachment: Attachment) -> None:
        history = dict(self._history)
        former = self._attachments.get(attachment.key)
        for lease in attachment.reserved:
            if not (former and lease in former.reserved):
                history[lease.version] = history[lease.version].taking(lease.address)
        self._commit({**self._attachments, attachment.key: attachment}, history)

    def remove(self, key: AttachmentKey) -> None:
        attachments, history = dict(self._attachments), dict(self._history)
        for lease in attachments.pop(key).reserved:
            before = history[lease.version]
            # A larger CIDR forgets the oldest; they come round again only after every other address has.
            history[lease.version] = _History(
                before.last, [*before.freed, lease.address][-self._limits.freed_addresses :]
            )
        self._commit(attachments, history)

    def _commit(self, attachments: dict[AttachmentKey, Attachment], history: dict[int, _History]) -> None:
        state = _State(STATE_VERSION, list(attachments.values()), history[4], history[6])
        self._attachments, self._history = attachments, history
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(self._path, msgspec.json.encode(state), 0o600)
        except OSError as error:
            self.fault = f"cannot write {self._path}: {error.strerror}"
        else:
            self.fault, self._written = None, self._revision()

    def _revision(self) -> tuple[int, ...] | None:
        try:
            status = self._path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns


def _decode(content: bytes) -> _State:
    state = files.decode(content, _State, STATE_VERSION)
    for history in (state.ipv4, state.ipv6):
        for text in history.freed if history.last is None else [history.last, *history.freed]:
            parse_address(text)
    return state


def is_assignable(address: Address, cidr: Network) -> bool:
    return address in cidr and 0 < int(address) - int(gateway_of(cidr)) <= capacity(cidr)


def is_within(lease: Lease, pod_cidrs: Iterable[Network]) -> bool:
    """Whether one of these pod CIDRs could have given out the lease's address."""
    return any(is_assignable(parse_address(lease.address), cidr) for cidr in pod_cidrs)


def leases_to_keep(
    attachment: Attachment, pod_cidrs: Collection[Network], others_cidrs: Collection[Network]
) -> list[Lease]:
    """Choose the leases that a running pod keeps once its node's pod CIDRs have changed.

    The kubelet knows the pod by its first address of each family, so the pod keeps that unless it now belongs
    to another node. If it lies outside `pod_cidrs`, the pod also keeps one that lies inside.
    """
    kept = []
    for first in attachment.reported_leases:
        if is_within(first, pod_cidrs):
            kept.append(first)
            continue
        addresses = parse_address(first.address), parse_address(first.gateway)
        if not any(address in cidr for cidr in others_cidrs for address in addresses):
            kept.append(first)
        held = (lease for lease in attachment.veth.leases if lease.version == first.version)
        kept += [lease for lease in held if is_within(lease, pod_cidrs)][:1]
    return kept


def _round_robin(cidr: Network, last: str | None) -> Iterator[Address]:
    """Every assignable address once, starting after `last`."""
    size, start = capacity(cidr), 0
    if last is not None and is_assignable(parse_address(last), cidr):
        start = int(parse_address(last)) - int(gateway_of(cidr))
    for step in range(size):
        yield gateway_of(cidr) + 1 + (start + step) % size
