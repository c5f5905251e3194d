"""Writing files that others may read, or run, at any moment."""

import os
from pathlib import Path
from typing import TypeVar

import msgspec


def temporary_path(path: Path) -> Path:
    """Where a file is written before its rename. The name is fixed, so kills leave no pile behind.

    Container runtimes do not load files with this suffix.
    """
    return path.with_name(f".{path.name}.draft")


def write_atomically(path: Path, content: bytes, mode: int, *, replace: bool = True) -> None:
    """Write a file so that readers see all of it or none. Without `replace`, an existing one is an error."""
    temporary = temporary_path(path)
    temporary.unlink(missing_ok=True)
    try:
        with temporary.open("xb") as file:
            os.fchmod(file.fileno(), mode)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if replace:
            temporary.replace(path)
        else:
            path.hardlink_to(temporary)
    finally:
        temporary.unlink(missing_ok=True)


class Versioned(msgspec.Struct):
    """A JSON state file, which begins with the version of its format."""

    version: int


class OtherVersionError(msgspec.ValidationError):
    """The file is another release's, and not damaged."""


T = TypeVar("T", bound=Versioned)


def decode(content: bytes, kind: type[T], version: int) -> T:
    """Decode a state file of exactly this version. Raises msgspec's DecodeError."""
    if (found := msgspec.json.decode(content, type=Versioned).version) != version:
        raise OtherVersionError(f"it has version {found}, and this agent reads only version {version}")
    return msgspec.json.decode(content, type=kind)
