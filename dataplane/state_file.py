"""JSON files that one agent leaves for the next, which may be of a later or an earlier release.

A release may add fields without a new version, since readers pass over those that they do not know.
"""

from typing import TypeVar

import msgspec


class Versioned(msgspec.Struct):
    version: int


class OtherVersionError(msgspec.ValidationError):
    """The file is another release's, and not damaged."""


T = TypeVar("T", bound=Versioned)


def decode(content: bytes, kind: type[T], version: int) -> T:
    """Raises msgspec's DecodeError."""
    if (found := msgspec.json.decode(content, type=Versioned).version) != version:
        raise OtherVersionError(f"it has version {found}, and this agent reads only version {version}")
    return msgspec.json.decode(content, type=kind)
