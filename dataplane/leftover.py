"""What the agent has left on a node."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple


class Leftover(NamedTuple):
    """Something of ours on the node, with its removal. Remove them in the order in which they are listed."""

    kind: str
    name: str
    remove: Callable[[], object]


def emptied_folder(folder: Path, contents: Iterable[Leftover]) -> list[Leftover]:
    """The folder as a leftover, if removing `contents` empties it and it is no mount."""
    going = {leftover.name for leftover in contents}
    if folder.is_dir() and not folder.is_mount() and going.issuperset(map(str, folder.iterdir())):
        return [Leftover("folder", str(folder), partial(remove_if_empty, folder))]
    return []


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
