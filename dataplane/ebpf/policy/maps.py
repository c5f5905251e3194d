"""Keeping the policy maps equal to the wanted policy, whatever an earlier agent or a failure left there."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

from dataplane.ebpf.maps import Map, MapFullError, fullness_of
from dataplane.ebpf.policy.version import NAMES, SUBJECTS, TABLES, PolicyVersion, version_of
from dataplane.errors import DataplaneError
from dataplane.policy_state import PolicyChanges, PolicyState, Subject
from dataplane.problems import Problems

Switch = Callable[[int, bool], None]
"""Puts a version in force, or none for 0, with or without audit, and has every flow revalidated."""


class PolicyMaps:
    """Applies policy changes to the current version, or writes a new version where that is not possible.

    The version that an earlier agent left stays in force until the first `update`.
    """

    def __init__(self, maps: Mapping[str, Map], switch: Switch, problems: Problems) -> None:
        self._maps, self._switch, self._problems = maps, switch, problems
        self._wanted: PolicyState | None = None
        self._version: PolicyVersion | None = None
        self._ifindexes: dict[str, int] = {}
        self._has_leftovers = self._may_have_room = False

    def set_link(self, name: str, ifindex: int | None) -> None:
        former = self._ifindexes.pop(name, None)
        if ifindex:
            self._ifindexes[name] = ifindex
        subject = self._wanted.subjects.get(name) if self._wanted else None
        if subject and former != ifindex:
            self._may_have_room = True
            with self._writing() as version:
                version.change_subjects({i: s for i, s in ((former, None), (ifindex, subject)) if i})

    def update(self, changes: PolicyChanges) -> None:
        self._wanted = self._wanted or PolicyState()
        self._wanted.apply(changes)
        self._may_have_room = True
        if self._version:
            with suppress(MapFullError):  # a new version settles whose rules fit
                with self._writing() as version:
                    self._write(version, changes)
                with self._writing(switches=False) as version:
                    version.remove_groups(group for group, each in changes.groups.items() if each is None)
        if self._version is None:
            self._write_anew()

    def maintain(self) -> None:
        if self._wanted is None:
            return
        if self._has_leftovers and self._version:
            self._delete_versions_but(self._version.number)
        with self._writing(switches=False) as version:
            version.tidy()
        self._retry_what_did_not_fit(version, self._wanted)
        self._forget_denials_of_old_rules(self._wanted)

    def read_links(self) -> set[str]:
        in_force = self._in_force()
        held = {key["ifindex"] for key, _ in self._maps[SUBJECTS].items() if key["version"] == in_force}
        return self._links_among(held)

    def _in_force(self) -> int:
        return int(self._maps["settings"].get(0)["policy_version"])

    def _write(self, version: PolicyVersion, changes: PolicyChanges) -> None:
        version.change_groups({group: each for group, each in changes.groups.items() if each is not None})
        version.change_subjects(self._by_ifindex(changes.subjects))

    def _by_ifindex(self, subjects: Mapping[str, Subject | None]) -> dict[int, Subject | None]:
        return {self._ifindexes[name]: each for name, each in subjects.items() if name in self._ifindexes}

    def _write_anew(self) -> PolicyVersion:
        wanted, in_force = self._wanted or PolicyState(), self._in_force()
        with explained():
            self._delete_versions_but(in_force)
            version = PolicyVersion(self._maps, in_force % 2 + 1)
            self._write(version, wanted.as_changes())
            self._switch_to(version)
        self._version, self._has_leftovers = version, True
        return version

    @contextmanager
    def _writing(self, *, switches: bool = True) -> Iterator[PolicyVersion]:
        """Gives the version to write to, and puts it in force afterwards.

        After a failure it is not known what the maps hold, so the next write starts a new version.
        """
        version = self._version or self._write_anew()
        self._version = None
        with explained():
            yield version
            if switches:
                self._switch_to(version)
        self._version = version

    def _switch_to(self, version: PolicyVersion) -> None:
        self._switch(0 if version.is_empty else version.number, bool(self._wanted and self._wanted.audit))
        links = ", ".join(sorted(self._links_among(version.cut_off)))
        shortage = (
            f"the policy maps are full at {self._maps[TABLES].limit} entries, so the pods whose rules "
            f"do not fit are cut off; raise --limit policy_entries. Their links: {links}"
        )
        self._problems.set("full policy maps", *([shortage] if links else []))

    def _links_among(self, ifindexes: set[int]) -> set[str]:
        return {name for name, ifindex in self._ifindexes.items() if ifindex in ifindexes}

    def _retry_what_did_not_fit(self, version: PolicyVersion, wanted: PolicyState) -> None:
        if self._may_have_room and (links := self._links_among(version.cut_off)):
            with self._writing():
                version.change_subjects(self._by_ifindex({name: wanted.subjects[name] for name in links}))
        self._may_have_room = False

    def _delete_versions_but(self, kept: int) -> None:
        for pinned in map(self._maps.__getitem__, NAMES):
            pinned.delete_all([key for key, _ in pinned.raw_items() if version_of(key) != kept])
        self._has_leftovers = False

    def _forget_denials_of_old_rules(self, wanted: PolicyState) -> None:
        denials = self._maps["denials"]
        counted = {rule for rule, _ in denials.items()}
        if len(counted) > denials.capacity // 2:
            for rule in counted - {rule.id for each in wanted.subjects.values() for rule in each.rules}:
                denials.delete(rule)
                counted.remove(rule)
        shortage = fullness_of(denials, "further rules' denials are not counted by policy")
        self._problems.set("denials", *([shortage] if len(counted) >= denials.limit else []))


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataplaneError(f"cannot write the policy maps: {error.strerror}") from error
