"""Which pod has which address, kept in one file that outlives the agent."""

from collections.abc import Callable, Iterable, Iterator, Mapping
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
from dataplane.state import PodPort

STATE_FILE = "ipam.json"
STATE_VERSION = 1


class DamagedFileError(DataplaneError):
    pass


class Attachment(msgspec.Struct, frozen=True, rename="camel"):
    """One interface of one pod. It is recorded before it is made, and removed unless it is `complete`.

    One that was rebuilt from the kernel may lack its `network`, and then has its link's name as its
    `container_id`. If it `follows_pod`, its name and host ports are those of the Pod that has its address.
    While it has other leases than those that the runtime was told, these are its `first_leases`.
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
        """The leases that its Pod's status shows for life."""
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
    def port(self) -> PodPort:
        return self.veth.port

    def __str__(self) -> str:
        owner = f"pod {self.pod_namespace}/{self.pod_name}" if self.pod_name else self.container_id
        return f"{self.interface} of {owner}"


class _History(msgspec.Struct):
    """For one family: how far the walk through the CIDR has come, and what was freed, oldest first."""

    last: str | None = None
    freed: list[str] = []

    def taking(self, address: str) -> "_History":
        return _History(address, [each for each in self.freed if each != address])


class _State(files.Versioned):
    attachments: list[Attachment]
    ipv4: _History
    ipv6: _History


def capacity(cidr: Network) -> int:
    """All but the network address, the gateway and IPv4's broadcast address."""
    return max(0, cidr.num_addresses - (3 if cidr.version == 4 else 2))


class Assignments:
    """Every change is in the file before its method returns, or else `fault` says why it is not."""

    def __init__(self, state_dir: Path, limits: Limits) -> None:
        self._path, self._limits = state_dir / STATE_FILE, limits
        self._attachments: dict[AttachmentKey, Attachment] = {}
        self._history = {4: _History(), 6: _History()}
        self._written: tuple[int, ...] | None = None
        self.fault: str | None = None

    @property
    def attachments(self) -> Mapping[AttachmentKey, Attachment]:
        """A snapshot: later changes do not alter it."""
        return self._attachments

    def load(self) -> None:
        """Raises DamagedFileError, or DataplaneError for a file of another version."""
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
        """The address to give out next. It stays free until `put` records it."""
        used = {lease.address for attachment in self._attachments.values() for lease in attachment.reserved}
        history = self._history[cidr.version]
        recently_used = used.union(history.freed)
        unused = (address for address in _walk(cidr, history.last) if str(address) not in recently_used)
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
        """Take these in place of those that were loaded."""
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
        was_disturbed = not self.fault and self._revision() != self._written
        if self.fault or was_disturbed:
            self._commit(self._attachments, self._history)
        return was_disturbed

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


def _walk(cidr: Network, last: str | None) -> Iterator[Address]:
    """Every assignable address once, starting after `last`."""
    size, start = capacity(cidr), 0
    if last is not None and is_assignable(parse_address(last), cidr):
        start = int(parse_address(last)) - int(gateway_of(cidr))
    for step in range(size):
        yield gateway_of(cidr) + 1 + (start + step) % size
