"""What the agent has left on a node."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Remnant(NamedTuple):
    """Finding one changes nothing. Remove them in the order in which they were listed."""

    kind: str
    name: str
    remove: Callable[[], object]


def remove_if_empty(folder: Path) -> None:
    """It stays if others keep something in it, or if it is a mount."""
    with suppress(OSError):
        folder.rmdir()
