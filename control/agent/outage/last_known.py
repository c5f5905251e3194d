"""The cluster's objects as last heard of, for an agent that starts while their source is away.

Each change is in a journal before the agent gets it, so a journal is never behind the kernel.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from control.agent.lifecycle import Freshness
from control.agent.outage.journal import Journal, Objects, apply_to
from control.agent.startup.options import Options
from control.defaults import BPFFS_LINK, NETWORK_JOURNAL, PODS_JOURNAL, POLICY_JOURNAL
from control.model.objects import Changes, Object, ObjectKey, Pod
from control.sources.resources import RESOURCES
from control.sources.source import Source
from control.state_dir import point_to_pins
from dataplane.problems import Problems

_NETWORK_KINDS = frozenset(resource.kind for resource in RESOURCES if resource.essential)
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_WAITING_SECONDS, _MAINTENANCE_SECONDS = 0.2, 3.0


class Consumer(Protocol):
    """Whoever takes the objects. These are the callbacks of `Source.start`, with the objects' freshness."""

    def deliver(self, changes: Changes, freshness: Freshness) -> None: ...

    def note_complete(self, freshness: Freshness) -> None: ...


class _ObjectGroup:
    """The objects of some kinds, with their journal. They are of use only once all have been listed."""

    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.listed: Objects | None = {}  # until they are complete
        self.recalled: list[ObjectKey] | None = None  # while an earlier agent's are in force
        self.was_read = False

    def take(self, changes: Changes) -> Changes:
        """Record changes from the source, and return those that the agent may have now."""
        if self.listed is None:
            self.journal.append(changes)
            return changes
        apply_to(self.listed, changes)
        return changes if self.recalled is None else {}

    def complete(self) -> Changes:
        """Note that the source has listed them all, and return the changes that were held back."""
        listed, recalled, self.listed, self.recalled = self.listed or {}, self.recalled, None, None
        self.journal.begin(listed)
        return {} if recalled is None else {**dict.fromkeys(recalled), **listed}

    def recall(self, objects: Objects) -> Changes:
        """Put an earlier agent's objects in force, and return the changes that this takes."""
        self.recalled = list(objects)
        self.journal.adopt(objects)
        return {**dict.fromkeys(self.listed or ()), **objects}


class LastKnown:
    """Passes a source's objects on, or an earlier agent's if the source `is_stalled` at the start.

    It also keeps the Pod objects of the node's own pods, which may be deleted while those run.
    """

    def __init__(
        self, options: Options, source: Source, is_stalled: Callable[[], bool], problems: Problems
    ) -> None:
        self._source, self._is_stalled, self._problems = source, is_stalled, problems
        self._options = options
        journals = {
            name: Journal(options.state_dir / name, stamp, problems)
            for name, stamp in _stamps(options).items()
        }
        self._network, self._policy = (
            _ObjectGroup(journals[NETWORK_JOURNAL]),
            _ObjectGroup(journals[POLICY_JOURNAL]),
        )
        self._pods, self._journals = journals[PODS_JOURNAL], journals
        self._lock, self._stopped = threading.Lock(), threading.Event()

    def start(self, consumer: Consumer) -> None:
        self._consumer = consumer
        self._source.start(self._take, self._complete)
        threading.Thread(target=self._run, name="last-known", daemon=True).start()

    def stop(self) -> None:
        self._source.stop()
        self._stopped.set()
        for journal in self._journals.values():
            journal.close()

    def save_anew(self) -> None:
        """Write all journals again, into a state folder that has been emptied."""
        with suppress(OSError):  # the folder itself is gone
            point_to_pins(self._options.state_dir, self._options.bpffs_dir)
            for name, stamp in _stamps(self._options).items():
                self._journals[name].restamp(stamp)

    def recall_local_pods(self) -> dict[str, Pod]:
        """The saved Pod objects of the local pods, by link. Call it once, before `keep_local_pods`."""
        objects = self._pods.read() or {}
        self._pods.begin(objects)
        return {key.name: item for key, item in objects.items() if isinstance(item, Pod)}

    def keep_local_pods(self, changes: dict[str, Pod | None]) -> None:
        self._pods.append({ObjectKey(Pod, "", link): pod for link, pod in changes.items()})

    def _take(self, changes: Changes) -> None:
        network: dict[ObjectKey, Object | None] = {}
        policy: dict[ObjectKey, Object | None] = {}
        for key, item in changes.items():
            (network if key.kind in _NETWORK_KINDS else policy)[key] = item
        with self._lock:
            passed = {**self._network.take(network), **self._policy.take(policy)}
            if is_first := self._network.listed is not None:
                passed.update(self._network.complete())
            if passed or is_first:
                self._consumer.deliver(passed, Freshness.CURRENT)

    def _complete(self) -> None:
        with self._lock:
            if held_back := self._policy.complete():
                self._consumer.deliver(held_back, Freshness.CURRENT)
            self._consumer.note_complete(Freshness.CURRENT)
            self._problems.clear(self)

    def _run(self) -> None:
        while not self._stopped.wait(_WAITING_SECONDS if self._may_recall() else _MAINTENANCE_SECONDS):
            if self._may_recall() and self._is_stalled():
                self._recall(self._network)
                if self._network.listed is None or self._network.recalled is not None:
                    self._recall(self._policy)
            for journal in self._journals.values():
                journal.maintain()

    def _may_recall(self) -> bool:
        return self._policy.listed is not None and not self._policy.was_read

    def _recall(self, group: _ObjectGroup) -> None:
        if group.was_read or group.listed is None:
            return
        group.was_read, objects = True, group.journal.read()
        with self._lock:
            if objects is None or group.listed is None:
                return
            self._problems.set(self, "the last known state is kept until the cluster's objects can be read")
            self._consumer.deliver(group.recall(objects), Freshness.LAST_KNOWN)
            if group is self._policy:
                self._consumer.note_complete(Freshness.LAST_KNOWN)


def _stamps(options: Options) -> dict[str, str]:
    """The stamp of each journal. It includes the flag that decides which of its objects are watched."""
    flags = {
        NETWORK_JOURNAL: options.services,
        POLICY_JOURNAL: options.network_policy != "off",
        PODS_JOURNAL: None,
    }
    return {
        name: f"{_boot_stamp(options.state_dir)} {options.node_name!a} {flag}" for name, flag in flags.items()
    }


def _boot_stamp(state_dir: Path) -> str:
    """A text that changes whenever the kernel may hold what no journal has heard of.

    That is after a reboot, and after a release without journals has run: those make the link anew.
    """
    link = (state_dir / BPFFS_LINK).lstat()
    return f"{_BOOT_ID.read_text().strip()} {link.st_ino} {link.st_ctime_ns}"
