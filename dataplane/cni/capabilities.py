"""What a runtime asks for in `runtimeConfig`: host ports and bandwidth limits."""

from typing import Annotated, Any, NamedTuple

import msgspec

from dataplane.addresses import parse_address
from dataplane.cni.protocol import CniError, ErrorCode
from dataplane.kernel.shaping import RateLimit
from dataplane.node.veth import PortMapping, PortNumber
from dataplane.state import Protocol

CAPABILITIES = ("portMappings", "bandwidth")

# Kubernetes has no setting for the burst, so runtimes pass this or more: minutes of traffic at most rates.
_PLACEHOLDER_BURST = 2**31 - 1
_LOWEST_RATE, _HIGHEST_RATE = 1000, 10**15  # as Kubernetes has them

_Bits = Annotated[int, msgspec.Meta(ge=0)]


class _Mapping(msgspec.Struct, rename="camel"):
    host_port: PortNumber
    container_port: PortNumber
    protocol: str = ""
    host_ip: str = msgspec.field(default="", name="hostIP")


class _Bandwidth(msgspec.Struct, rename="camel"):
    ingress_rate: _Bits = 0
    ingress_burst: _Bits = 0
    egress_rate: _Bits = 0
    egress_burst: _Bits = 0


class _RuntimeConfigJson(msgspec.Struct, rename="camel"):
    port_mappings: list[_Mapping] | None = None
    bandwidth: _Bandwidth | None = None


_SPELLINGS = {
    name.lower(): name
    for struct in (_RuntimeConfigJson, _Mapping, _Bandwidth)
    for name in struct.__struct_encode_fields__
}


class RuntimeConfig(NamedTuple):
    """A pod's host ports and bandwidth limits. `ingress` limits the traffic to the pod."""

    port_mappings: tuple[PortMapping, ...]
    ingress: RateLimit | None
    egress: RateLimit | None


def parse_runtime_config(runtime_config: Any) -> RuntimeConfig:
    """Validate a request's `runtimeConfig`. Raises CniError if it is bad."""
    try:
        config = (
            msgspec.convert(_normalise_keys(runtime_config), _RuntimeConfigJson | None)
            or _RuntimeConfigJson()
        )
        bandwidth = config.bandwidth or _Bandwidth()
        return RuntimeConfig(
            _port_mappings(config.port_mappings or []),
            _limit("ingressRate", bandwidth.ingress_rate, bandwidth.ingress_burst),
            _limit("egressRate", bandwidth.egress_rate, bandwidth.egress_burst),
        )
    except (msgspec.ValidationError, ValueError, RecursionError) as error:
        raise CniError(ErrorCode.INVALID_CONFIG, f"bad runtimeConfig: {error}") from None


def _normalise_keys(value: Any) -> Any:
    """Spell the known keys as the specification does, and drop the others.

    Go reads keys in any case, and containerd relies on it: it writes `HostPort` and `IngressRate`.
    """
    if isinstance(value, list):
        return [_normalise_keys(item) for item in value]
    if isinstance(value, dict):
        return {
            _SPELLINGS[key.lower()]: _normalise_keys(value[key]) for key in value if key.lower() in _SPELLINGS
        }
    return value


def _port_mappings(listed: list[_Mapping]) -> tuple[PortMapping, ...]:
    mappings: dict[tuple[str, int, str], PortMapping] = {}
    for entry in listed:
        protocol = entry.protocol.upper() or "TCP"
        if protocol not in Protocol.__members__:
            raise ValueError(f"the protocol {entry.protocol[:32]!r} is none of tcp, udp and sctp")
        address = entry.host_ip and str(parse_address(entry.host_ip[:80]))
        mapping = PortMapping(entry.host_port, entry.container_port, protocol, address)
        if mappings.setdefault((address, entry.host_port, protocol), mapping) != mapping:
            raise ValueError(f"host port {entry.host_port}/{protocol} leads to two container ports")
    return tuple(mappings.values())


def _limit(name: str, rate: int, burst: int) -> RateLimit | None:
    if not rate:
        return None
    if not _LOWEST_RATE <= rate <= _HIGHEST_RATE:
        raise ValueError(f"{name} must be between 1 kbit/s and 1 Pbit/s, not {rate} bit/s")
    return RateLimit(rate, burst if 0 < burst < _PLACEHOLDER_BURST else None)
