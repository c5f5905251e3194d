"""CNI calls as the shim relays them.

A request is `NAME=value` and a zero byte for each CNI variable, one more zero byte, and then the
network configuration up to the end of the stream. A reply is the CNI error code in decimal (0 for
success), a newline, what the shim is to print, and a zero byte.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from typing import Any

import msgspec

from dataplane.addresses import DEFAULT_ROUTE
from dataplane.errors import DataplaneError
from dataplane.node.veth import Veth
from dataplane.problems import printable

VERSIONS = ("0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0")
MAX_REQUEST_BYTES = 2 << 20  # the shim's limit on the configuration, and as much for the variables

_CONTAINER_ID = re.compile(r"[a-zA-Z0-9][a-zA-Z0-9_.-]{0,254}")
# The kernel would read "%d" as a template, and choose a name itself.
_INTERFACE_NAME = re.compile(r"(?!\.\.?$)(?:(?![/:%])[!-~]){1,15}")


class Command(Enum):
    """The values of CNI_COMMAND that the agent understands."""

    ADD = "ADD"
    DEL = "DEL"
    CHECK = "CHECK"
    STATUS = "STATUS"
    GC = "GC"


_FIRST_VERSION = {Command.CHECK: "0.4.0", Command.STATUS: "1.1.0", Command.GC: "1.1.0"}


class ErrorCode(IntEnum):
    """The specification's codes, and from 100 our own."""

    INCOMPATIBLE_VERSION = 1
    UNKNOWN_CONTAINER = 3
    INVALID_ENVIRONMENT = 4
    IO_FAILURE = 5
    UNDECODABLE = 6
    INVALID_CONFIG = 7
    TRY_AGAIN_LATER = 11
    NO_FREE_ADDRESS = 100
    CHECK_FAILED = 101
    INTERNAL = 999


class CniError(DataplaneError):
    """A failure that is reported to the runtime with its own CNI error code."""

    def __init__(self, code: ErrorCode, message: str) -> None:
        super().__init__(message)
        self.code = code


class AttachmentKey(msgspec.Struct, frozen=True):
    """What identifies an attachment in the specification: a container and an interface in it."""

    container_id: str = msgspec.field(name="containerID")
    interface: str = msgspec.field(name="ifname")


class PreviousResult(msgspec.Struct, frozen=True):
    """The result of the plugins before ours in the chain."""

    interfaces: list[dict[str, Any]] | None = None
    ips: list[dict[str, Any]] | None = None
    routes: list[dict[str, Any]] | None = None
    dns: dict[str, Any] | None = None


_KeysIfGiven = frozenset[AttachmentKey] | None | msgspec.UnsetType


class NetworkConfig(msgspec.Struct, frozen=True, rename="camel"):
    """The fields that we read of the JSON which the runtime passes on standard input."""

    cni_version: str
    name: str
    prev_result: PreviousResult | None = None
    runtime_config: Any = None  # only ADD validates it, or the DEL after a refused ADD would fail too
    valid_attachments: _KeysIfGiven = msgspec.field(default=msgspec.UNSET, name="cni.dev/valid-attachments")
    # The name under which the first edition of specification 1.1.0 gave the same list.
    attachments: _KeysIfGiven = msgspec.field(default=msgspec.UNSET, name="cni.dev/attachments")

    def keys_to_keep(self) -> frozenset[AttachmentKey] | None:
        """GC's list, or None if there is none. Go writes an empty list as null."""
        for keys in (self.valid_attachments, self.attachments):
            if keys is not msgspec.UNSET:
                return keys or frozenset()
        return None


@dataclass(frozen=True, slots=True)
class CniRequest:
    """One call by the runtime. `is_abandoned` tells whether the shim has stopped waiting for the reply."""

    command: Command
    config: NetworkConfig
    container_id: str = ""
    interface: str = ""
    netns: str = ""
    pod_namespace: str = ""
    pod_name: str = ""
    pod_uid: str = ""
    is_abandoned: Callable[[], bool] = field(default=lambda: False, compare=False, repr=False)

    @property
    def key(self) -> AttachmentKey:
        return AttachmentKey(self.container_id, self.interface)


@dataclass(frozen=True, slots=True)
class CniReply:
    """The answer to a call: success, with a result for ADD, or else an error's code and message."""

    result: dict[str, Any] | None = None
    error: ErrorCode | None = None
    message: str = ""

    @classmethod
    def failure(cls, error: ErrorCode, message: str) -> "CniReply":
        return cls(error=error, message=printable(message))

    def encode(self, cni_version: str) -> bytes:
        body = self.result if self.error is None else {"code": self.error, "msg": self.message}
        output = b"" if body is None else msgspec.json.encode({"cniVersion": cni_version, **body}) + b"\n"
        return b"%d\n%s\0" % (self.error or 0, output)


def add_result(veth: Veth, config: NetworkConfig) -> dict[str, Any]:
    """Build ADD's result, in the shape that the request's version of the specification gives it.

    Our interfaces, addresses and routes follow those of earlier plugins in the chain.
    """
    previous = config.prev_result or PreviousResult()
    mtu = {"mtu": veth.mtu} if config.cni_version >= "1.1.0" else {}
    route_mtu = {"mtu": veth.route_mtu} if mtu and veth.route_mtu else {}
    interfaces = [
        *(previous.interfaces or ()),
        {"name": veth.name, "mac": veth.host_mac, **mtu},
        {"name": veth.interface, "mac": veth.pod_mac, "sandbox": veth.netns.path, **mtu},
    ]
    ips, routes = list(previous.ips or ()), list(previous.routes or ())
    for lease in veth.leases:
        version = {"version": str(lease.version)} if config.cni_version < "1.0.0" else {}
        address = f"{lease.address}/{lease.prefix_length}"
        ips.append(
            {**version, "address": address, "gateway": lease.gateway, "interface": len(interfaces) - 1}
        )
        # Multus takes the interface that reports a default route for the pod's way out.
        if not lease.metric:
            routes.append({"dst": DEFAULT_ROUTE[lease.version], "gw": lease.gateway, **route_mtu})
    return {"interfaces": interfaces, "ips": ips, "routes": routes, "dns": previous.dns or {}}


def parse_request(message: bytes) -> CniRequest:
    """Parse what the shim sent. Raises CniError unless the request has all that its command needs."""
    header, separator, document = message.partition(b"\0\0")
    if not separator:
        raise CniError(ErrorCode.UNDECODABLE, "the request did not come from the dataplane CNI plugin")
    variables = _parse_pairs(header.decode(errors="replace"), "\0")
    command = _parse_command(variables.get("CNI_COMMAND", ""))
    config = _parse_config(document, command)
    if command in (Command.STATUS, Command.GC):
        return CniRequest(command, config)
    arguments = _parse_pairs(variables.get("CNI_ARGS", ""), ";")
    return CniRequest(
        command,
        config,
        container_id=_require(variables, "CNI_CONTAINERID", _CONTAINER_ID, "letters, digits and _.-"),
        interface=_require(variables, "CNI_IFNAME", _INTERFACE_NAME, "a link name of at most 15 bytes"),
        netns=variables.get("CNI_NETNS", ""),
        pod_namespace=printable(arguments.get("K8S_POD_NAMESPACE", "")[:253]),
        pod_name=printable(arguments.get("K8S_POD_NAME", "")[:253]),
        pod_uid=printable(arguments.get("K8S_POD_UID", "")[:253]),
    )


def _parse_pairs(text: str, separator: str) -> dict[str, str]:
    return {name: value for name, _, value in (pair.partition("=") for pair in text.split(separator))}


def _parse_command(name: str) -> Command:
    try:
        return Command(name)
    except ValueError:
        raise CniError(ErrorCode.INVALID_ENVIRONMENT, f"unknown CNI_COMMAND {name[:32]!r}") from None


def _parse_config(document: bytes, command: Command) -> NetworkConfig:
    try:
        config = msgspec.json.decode(document, type=NetworkConfig)
    except msgspec.ValidationError as error:
        raise CniError(ErrorCode.INVALID_CONFIG, f"bad network configuration: {error}") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise CniError(ErrorCode.UNDECODABLE, f"cannot read the network configuration: {error}") from None
    allowed = VERSIONS[VERSIONS.index(_FIRST_VERSION.get(command, VERSIONS[0])) :]
    if config.cni_version not in allowed:
        raise CniError(
            ErrorCode.INCOMPATIBLE_VERSION,
            f"{command.value} needs cniVersion {' or '.join(allowed)}, not {config.cni_version[:32]!r}",
        )
    return config


def _require(variables: dict[str, str], name: str, pattern: re.Pattern[str], rule: str) -> str:
    value = variables.get(name, "")
    if not pattern.fullmatch(value):
        raise CniError(ErrorCode.INVALID_ENVIRONMENT, f"{name} must be {rule}, not {value[:80]!r}")
    return value
