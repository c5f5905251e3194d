"""ip-masq-agent's configuration file, read by its rules."""

import re
from ipaddress import ip_network
from typing import Any, NamedTuple

from control.sources.documents import BrokenFileError, yaml_documents
from dataplane.addresses import Network
from dataplane.limits import Limits

_PRIVATE_RANGES = ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16"]
_LINK_LOCAL = {"masqLinkLocal": ip_network("169.254.0.0/16"), "masqLinkLocalIPv6": ip_network("fe80::/10")}
_CIDR_LIMIT = 64
# Go matches keys in any letter case.
_KEYS = {key.lower(): key for key in ("nonMasqueradeCIDRs", "cidrLimit", "resyncInterval", *_LINK_LOCAL)}
_BOOLEANS = dict.fromkeys(("true", "yes", "y", "on"), True) | dict.fromkeys(
    ("false", "no", "n", "off"), False
)
# The pattern is unambiguous, so that a long text that fails cannot make it backtrack.
_GO_DURATION = re.compile(r"[-+]?(?:0|(?:(?:\d+(?:\.\d*)?|\.\d+)(?:ns|[uµμm]s|s|m|h))+)", re.ASCII)


class MasqueradeConfig(NamedTuple):
    """The networks that the file exempts, and the keys in it that mean nothing."""

    unmasqueraded: frozenset[Network]
    unknown_keys: tuple[str, ...]


def parse_masquerade_config(content: bytes, limits: Limits) -> MasqueradeConfig:
    """Parse YAML or JSON, with ip-masq-agent's defaults for what it leaves out. Raises BrokenFileError."""
    written = _mapping(content, limits)
    fields = {_KEYS[key.lower()]: value for key, value in written.items() if key.lower() in _KEYS}
    networks = _networks(fields.get("nonMasqueradeCIDRs", _PRIVATE_RANGES), _limit(fields.get("cidrLimit")))
    networks += [network for key, network in _LINK_LOCAL.items() if not _boolean(key, fields.get(key))]
    # Only checked: changes are followed sooner than any interval would ask.
    if (interval := fields.get("resyncInterval")) is not None and not _GO_DURATION.fullmatch(str(interval)):
        raise BrokenFileError(f"resyncInterval: {interval!r} is not a duration such as 60s")
    return MasqueradeConfig(frozenset(networks), tuple(key for key in written if key.lower() not in _KEYS))


def _mapping(content: bytes, limits: Limits) -> dict[str, Any]:
    match [document.value for document in yaml_documents(content, limits) if document.value is not None]:
        case []:
            return {}
        case [{"kind": "ConfigMap"}]:
            raise BrokenFileError("this is a ConfigMap's manifest; mount the ConfigMap, and name its file")
        case [dict(mapping)]:
            return {str(key): value for key, value in mapping.items()}
    raise BrokenFileError("it is not one mapping with keys such as nonMasqueradeCIDRs")


def _networks(listed: Any, limit: int) -> list[Network]:
    if not isinstance(listed, list | None):
        raise BrokenFileError(f"nonMasqueradeCIDRs: {listed!r} is not a list")
    if listed and len(listed) > limit:
        raise BrokenFileError(f"nonMasqueradeCIDRs has {len(listed)} entries, and cidrLimit is {limit}")
    return [_network(str(item)) for item in listed or ()]


def _network(text: str) -> Network:
    try:
        if "/" not in text:
            raise ValueError(f"{text!r} has no prefix length")
        return ip_network(text.strip())
    except ValueError as error:
        raise BrokenFileError(f"nonMasqueradeCIDRs: {error}") from None


def _limit(value: Any) -> int:
    if value is not None and not re.fullmatch(r"[0-9]{1,9}", str(value)):
        raise BrokenFileError(f"cidrLimit: {value!r} is not a count")
    return _CIDR_LIMIT if value is None else int(value)


def _boolean(key: str, value: Any) -> bool:
    if value is not None and str(value).lower() not in _BOOLEANS:
        raise BrokenFileError(f"{key}: {value!r} is not true or false")
    return value is not None and _BOOLEANS[str(value).lower()]
