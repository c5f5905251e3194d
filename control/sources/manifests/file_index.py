"""Tracks what each file last defined, and which definition of an object is in force. It does no I/O."""

from collections import defaultdict
from collections.abc import Mapping, Set

from control.sources.manifests.kinds import Item, ItemKey
from control.sources.manifests.parsing import FileContents
from dataplane.problems import Problems

ReadResult = FileContents | str | None
"""The result of reading a file: its contents, why it is broken, or None if it is gone."""


class FileIndex:
    """The items of every file. A broken file, or a bad object in it, keeps its last good version."""

    def __init__(self, problems: Problems) -> None:
        self.broken: set[str] = set()
        self.formerly_in_force: set[str] = set()  # under an earlier agent, and not read whole since
        self._problems = problems
        self._files: dict[str, dict[ItemKey, Item]] = {}
        self._paths_defining: dict[ItemKey, set[str]] = defaultdict(set)

    @property
    def files_in_force(self) -> Set[str]:
        return self._files.keys()

    def update(self, results: Mapping[str, ReadResult]) -> dict[ItemKey, Item | None]:
        """Take the results of reading files, by path, and return the items that they touch.

        All come in one call, so that an object can move between files without vanishing.
        """
        touched: set[ItemKey] = set()
        for path, result in results.items():
            old = self._files.get(path, {})
            new = self._accept(path, result, old)
            for key in old.keys() - new.keys():
                self._paths_defining[key].remove(path)
            for key in new.keys() - old.keys():
                self._paths_defining[key].add(path)
            touched.update(old, new)
            if new:
                self._files[path] = new
            else:
                self._files.pop(path, None)
        return {key: self._in_force(key) for key in touched}

    def _accept(self, path: str, result: ReadResult, old: dict[ItemKey, Item]) -> dict[ItemKey, Item]:
        if (
            (old or path in self.formerly_in_force)
            and isinstance(result, FileContents)
            and not result.is_manifest
        ):
            # This is what `command > file` leaves behind when the command fails.
            result = "it is empty or holds no Kubernetes object (to remove its objects, delete it)"
        if isinstance(result, str):
            self.broken.add(path)
            self._problems.set(path, f"{path}: {result}{'; what it last said stays in force' if old else ''}")
            return old
        self.broken.discard(path)
        self.formerly_in_force.discard(path)
        contents = result or FileContents()
        self._problems.set(path, *(f"{path}: {problem}" for problem in contents.problems))
        return {key: old[key] for key in contents.skipped if key in old} | contents.items

    def _in_force(self, key: ItemKey) -> Item | None:
        """Return the definition in the path that sorts last, which would also win with `kubectl apply`."""
        if not self._paths_defining[key]:
            del self._paths_defining[key]
            self._problems.clear(key)
            return None
        *others, last = sorted(self._paths_defining[key])
        item = self._files[last][key]
        differing = (path for path in others if self._files[path][key] != item)
        self._problems.set(
            key, *(f"{path}: {key} is also defined in {last}, which wins" for path in differing)
        )
        return item
