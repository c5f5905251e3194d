"""The kinds of value that the agent's flags take."""

import re
from collections.abc import Callable
from ipaddress import ip_network
from typing import Any
from urllib.parse import urlsplit

import click

from dataplane.addresses import Network, parse_address
from dataplane.limits import LIMIT_RANGES

_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_UNIT_BYTES = {"": 1, "k": 10**3, "M": 10**6, "G": 10**9, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30}
_LONGEST_DURATION = 365 * 24 * 3600


class FlagError(click.UsageError):
    """A value that only the node shows to be bad. The message names the flag."""


class Parsed(click.ParamType[Any]):
    """A value read by a function that raises ValueError."""

    envvar_list_splitter = ","

    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _cidrs(text: str) -> list[Network]:
    return [ip_network(item, strict=False) for item in _items(text)]


def _families(text: str) -> frozenset[int]:
    names = set(_items(text.lower()))
    if names != {"none"} and not (names and names <= {"ipv4", "ipv6"}):
        raise ValueError(f"{text!r} is not ipv4, ipv6, ipv4,ipv6 or none")
    return frozenset(int(name[-1]) for name in names - {"none"})


def parse_duration(text: str) -> float:
    """Seconds, from the form that Kubernetes' own flags take: 90s, 1h30m."""
    part = r"(\d+(?:\.\d+)?)(ms|s|m|h)"
    if not re.fullmatch(f"(?:{part})+", text):
        raise ValueError(f"{text!r} is not a duration such as 90s, 15m or 24h")
    seconds = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in re.findall(part, text))
    if not 0 < seconds <= _LONGEST_DURATION:
        raise ValueError(f"{text!r} is not above zero and at most a year")
    return seconds


def _size(text: str) -> int:
    found = re.fullmatch(r"(\d+)([A-Za-z]*)", text)
    if not found or found[2] not in _UNIT_BYTES:
        raise ValueError(f"{text!r} is not a size such as 500Ki, 100Mi or 1G")
    if (size := int(found[1]) * _UNIT_BYTES[found[2]]) < 4096:
        raise ValueError(f"{text!r} is less than 4Ki")
    return size


def _bind_address(text: str) -> tuple[str, int]:
    """Parse ADDRESS:PORT. An empty host stands for every address.

    So that `[$(IP)]:PORT` fits every node, IPv4 may be in brackets too, and empty ones stand for localhost.
    """
    plain = re.sub(r"^\[([\d.]*)\]", lambda found: found[1] or "localhost", text)
    parts = urlsplit(f"//{plain}")
    if not parts.port or parts.netloc != plain:
        raise ValueError(f"{text!r} is not ADDRESS:PORT, [ADDRESS]:PORT or :PORT")
    host = "127.0.0.1" if parts.hostname == "localhost" else parts.hostname
    return str(parse_address(host)) if host else "", parts.port


def _icmp_types(text: str) -> frozenset[int]:
    for item in _items(text):
        if not (item.isdecimal() and int(item) < 256):
            raise ValueError(f"{item!r} is not an ICMP type's number, from 0 to 255")
    return frozenset(map(int, _items(text)))


def _link_name(text: str) -> str:
    if not re.fullmatch(r"[^\s/:]{1,15}", text.strip()):
        raise ValueError(f"{text!r} cannot be the name of a link")
    return text.strip()


def _limit(text: str) -> tuple[str, int]:
    given, _, value = (part.strip() for part in text.partition("="))
    name = given.replace("-", "_")
    if name in ("flows", "frontends", "backends"):
        raise ValueError(f"{name} has a flag of its own, --max-{name}")
    if name not in LIMIT_RANGES:
        raise ValueError(f"{given!r} is not one of {', '.join(sorted(LIMIT_RANGES))}")
    found, allowed = re.fullmatch(r"([0-9]{1,12})([A-Za-z]*)", value), LIMIT_RANGES[name]
    if not found or found[2] not in _UNIT_BYTES:
        raise ValueError(f"{text!r} is not NAME=NUMBER, such as {name}={allowed.default}")
    number = int(found[1]) * _UNIT_BYTES[found[2]]
    if not allowed.least <= number <= allowed.most:
        raise ValueError(f"{name} must be from {allowed.least} to {allowed.most}, not {number}")
    if allowed.is_power_of_two and number.bit_count() != 1:
        raise ValueError(f"{name} must be a power of two, such as 4Mi, not {number}")
    return name, number


CIDRS = Parsed("cidr", _cidrs)
FAMILIES = Parsed("ipv4,ipv6|none", _families)
DURATION = Parsed("duration", parse_duration)
SIZE = Parsed("size", _size)
BIND_ADDRESS = Parsed("address:port", _bind_address)
ICMP_TYPES = Parsed("number,...", _icmp_types)
LIMITS = Parsed("name=number", lambda text: dict(map(_limit, _items(text))))
LINK_NAME = Parsed("link", _link_name)
NODE_PORT_RANGES = Parsed("cidr|primary", lambda text: text if text == "primary" else _cidrs(text))
ADDRESSES = Parsed("address", lambda text: list(map(parse_address, _items(text))))
