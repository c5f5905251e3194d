"""Defines what the agent asks of a source of objects."""

from collections.abc import Callable
from typing import Protocol

from control.model.objects import Changes, Object

Deliver = Callable[[Changes], None]


class Source(Protocol):
    """Delivers Kubernetes objects and their changes. `ApiSource` and `ManifestSource` implement it."""

    def start(self, deliver: Deliver, on_complete: Callable[[], None]) -> None:
        """Return at once, and call `deliver` from background threads.

        The first call holds every object of every essential kind, even if there are none: the agent
        prunes what it adopted after it. Later calls hold only what changed. `on_complete` is called
        once, when the other kinds have been delivered too.
        """

    def stop(self) -> None: ...

    def serves(self, kind: type[Object]) -> bool:
        """Whether there can be objects of a kind that may need a CRD."""

    def problems(self) -> list[str]:
        """List what is wrong right now, a line each: a broken file, a bad object, a lost server."""
