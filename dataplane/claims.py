"""Settling who gets a key that several owners ask for."""

from collections.abc import Callable, Hashable, KeysView, Mapping
from typing import Any, Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Claims(Generic[K, V]):
    """Values that owners claim for keys. The lowest `rank` wins, then the first owner by name.

    So the result does not depend on the order in which the claims came.
    """

    def __init__(self, rank: Callable[[V], Any] = lambda _: 0) -> None:
        self._rank = rank
        self._by_owner: dict[str, Mapping[K, V]] = {}
        self._owners: dict[K, tuple[str, ...]] = {}

    def set(self, owner: str, claims: Mapping[K, V]) -> dict[K, V | None]:
        """Replace all of an owner's claims. Returns the keys whose value changed; None if it is gone."""
        before = {key: self.get(key) for key in self.keys_of(owner) | claims.keys()}
        if claims:
            self._by_owner[owner] = claims
        else:
            self._by_owner.pop(owner, None)
        for key in before:
            owners = [other for other in self._owners.pop(key, ()) if other != owner]
            if key in claims:
                owners.append(owner)
            if len(owners) > 1:
                owners.sort(key=lambda name: (self._rank(self._by_owner[name][key]), name))
            if owners:
                self._owners[key] = tuple(owners)
        return {key: now for key, value in before.items() if (now := self.get(key)) != value}

    def get(self, key: K) -> V | None:
        owners = self._owners.get(key)
        return self._by_owner[owners[0]][key] if owners else None

    def keys(self) -> KeysView[K]:
        return self._owners.keys()

    def keys_of(self, owner: str) -> KeysView[K]:
        return self._by_owner.get(owner, {}).keys()

    def owners(self, key: K) -> tuple[str, ...]:
        """Everyone who claims the key, the winner first."""
        return self._owners.get(key, ())

    def winners(self) -> dict[K, V]:
        return {key: self._by_owner[owners[0]][key] for key, owners in self._owners.items()}
