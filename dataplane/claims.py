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
        # Tuples, since there is an owner for each Service, and a dict of one entry takes 200 bytes.
        self._keys: dict[str, tuple[K, ...]] = {}
        self._claims: dict[K, tuple[tuple[str, V], ...]] = {}  # owner and value; the winner first

    def set(self, owner: str, claims: Mapping[K, V]) -> dict[K, V | None]:
        """Replace all of an owner's claims. Returns the keys whose value changed; None if it is gone."""
        before = {key: self.get(key) for key in (*claims, *self.keys_of(owner))}
        if claims:
            self._keys[owner] = tuple(claims)
        else:
            self._keys.pop(owner, None)
        for key in before:
            rivals = [claim for claim in self._claims.pop(key, ()) if claim[0] != owner]
            if key in claims:
                rivals.append((owner, claims[key]))
            if len(rivals) > 1:
                rivals.sort(key=lambda claim: (self._rank(claim[1]), claim[0]))
            if rivals:
                self._claims[key] = tuple(rivals)
        return {key: now for key, value in before.items() if (now := self.get(key)) != value}

    def get(self, key: K) -> V | None:
        claims = self._claims.get(key)
        return claims[0][1] if claims else None

    def keys(self) -> KeysView[K]:
        return self._claims.keys()

    def keys_of(self, owner: str) -> tuple[K, ...]:
        return self._keys.get(owner, ())

    def owners(self, key: K) -> tuple[str, ...]:
        """Everyone who claims the key, the winner first."""
        return tuple([owner for owner, _ in self._claims.get(key, ())])

    def winners(self) -> dict[K, V]:
        return {key: claims[0][1] for key, claims in self._claims.items()}
