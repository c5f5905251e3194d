"""Keeping the policy maps equal to the wanted policy, whatever an earlier agent or a failure left there."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

from dataplane.ebpf.maps import Map, MapFullError, fullness_of
from dataplane.ebpf.policy.version import NAMES, SUBJECTS, TABLES, PolicyVersion, edition_of
from dataplane.errors import DataplaneError
from dataplane.policy_state import PolicyChanges, PolicyState, Subject
from dataplane.problems import Problems

Switch = Callable[[int, bool], None]
"""Puts an edition in force, or none for 0, with or without audit, and has every flow reviewed."""


class PolicyMaps:
    """The edition that is found in force stays so until the first `update`."""

    def __init__(self, maps: Mapping[str, Map], switch: Switch, problems: Problems) -> None:
        self._maps, self._switch, self._problems = maps, switch, problems
        self._wanted: PolicyState | None = None
        self._edition: PolicyVersion | None = None
        self._ifindexes: dict[str, int] = {}
        self._has_leftovers = self._may_have_room = False

    def set_link(self, name: str, ifindex: int | None) -> None:
        former = self._ifindexes.pop(name, None)
        if ifindex:
            self._ifindexes[name] = ifindex
        subject = self._wanted.subjects.get(name) if self._wanted else None
        if subject and former != ifindex:
            self._may_have_room = True
            with self._writing() as edition:
                edition.change_subjects({i: s for i, s in ((former, None), (ifindex, subject)) if i})

    def update(self, changes: PolicyChanges) -> None:
        self._wanted = self._wanted or PolicyState()
        self._wanted.apply(changes)
        self._may_have_room = True
        if self._edition:
            with suppress(MapFullError):  # a new edition settles whose rules fit
                with self._writing() as edition:
                    self._write(edition, changes)
                with self._writing(switches=False) as edition:
                    edition.remove_groups(group for group, each in changes.groups.items() if each is None)
        if self._edition is None:
            self._write_anew()

    def maintain(self) -> None:
        if self._wanted is None:
            return
        if self._has_leftovers and self._edition:
            self._delete_editions_but(self._edition.number)
        with self._writing(switches=False) as edition:
            edition.tidy()
        self._retry_what_did_not_fit(edition, self._wanted)
        self._forget_denials_of_old_rules(self._wanted)

    def read_links(self) -> set[str]:
        in_force = self._in_force()
        held = {key["ifindex"] for key, _ in self._maps[SUBJECTS].items() if key["edition"] == in_force}
        return self._links_among(held)

    def _in_force(self) -> int:
        return int(self._maps["settings"].get(0)["policy_edition"])

    def _write(self, edition: PolicyVersion, changes: PolicyChanges) -> None:
        edition.change_groups({group: each for group, each in changes.groups.items() if each is not None})
        edition.change_subjects(self._by_ifindex(changes.subjects))

    def _by_ifindex(self, subjects: Mapping[str, Subject | None]) -> dict[int, Subject | None]:
        return {self._ifindexes[name]: each for name, each in subjects.items() if name in self._ifindexes}

    def _write_anew(self) -> PolicyVersion:
        wanted, in_force = self._wanted or PolicyState(), self._in_force()
        with _explained():
            self._delete_editions_but(in_force)
            edition = PolicyVersion(self._maps, in_force % 2 + 1)
            self._write(edition, wanted.as_changes())
            self._switch_to(edition)
        self._edition, self._has_leftovers = edition, True
        return edition

    @contextmanager
    def _writing(self, *, switches: bool = True) -> Iterator[PolicyVersion]:
        """After a failure it is not known what the maps hold, so the next write starts a new edition."""
        edition = self._edition or self._write_anew()
        self._edition = None
        with _explained():
            yield edition
            if switches:
                self._switch_to(edition)
        self._edition = edition

    def _switch_to(self, edition: PolicyVersion) -> None:
        self._switch(0 if edition.is_empty else edition.number, bool(self._wanted and self._wanted.audit))
        links = ", ".join(sorted(self._links_among(edition.cut_off)))
        shortage = (
            f"the policy maps are full at {self._maps[TABLES].limit} entries, so the pods whose rules "
            f"do not fit are cut off; raise --limit policy_entries. Their links: {links}"
        )
        self._problems.set("full policy maps", *([shortage] if links else []))

    def _links_among(self, ifindexes: set[int]) -> set[str]:
        return {name for name, ifindex in self._ifindexes.items() if ifindex in ifindexes}

    def _retry_what_did_not_fit(self, edition: PolicyVersion, wanted: PolicyState) -> None:
        if self._may_have_room and (links := self._links_among(edition.cut_off)):
            with self._writing():
                edition.change_subjects(self._by_ifindex({name: wanted.subjects[name] for name in links}))
        self._may_have_room = False

    def _delete_editions_but(self, kept: int) -> None:
        for pinned in map(self._maps.__getitem__, NAMES):
            pinned.delete_all([key for key, _ in pinned.raw_items() if edition_of(key) != kept])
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
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataplaneError(f"cannot write the policy maps: {error.strerror}") from error
