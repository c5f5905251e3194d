"""Writing files that others may read, or run, at any moment."""

import os
from pathlib import Path
from typing import TypeVar

import msgspec


def draft_of(path: Path) -> Path:
    """One fixed name, so that kills leave no pile behind. Runtimes do not load its suffix."""
    return path.with_name(f".{path.name}.draft")


def write_atomically(path: Path, content: bytes, mode: int, *, replace: bool = True) -> None:
    """Readers see all of the old file or all of the new. Without `replace`, an old one is an error."""
    draft = draft_of(path)
    draft.unlink(missing_ok=True)
    try:
        with draft.open("xb") as file:
            os.fchmod(file.fileno(), mode)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if replace:
            draft.replace(path)
        else:
            path.hardlink_to(draft)
    finally:
        draft.unlink(missing_ok=True)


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
