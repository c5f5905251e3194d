"""Recognises a kind, an API group or a key that is not spelled as Kubernetes spells it."""

import difflib
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from functools import cache, lru_cache
from typing import Any, NamedTuple

from msgspec import inspect

_LONGEST_WORD = 100
_SEPARATORS = str.maketrans("", "", "-_\u200b\ufeff")


class Keys(NamedTuple):
    """The keys that a mapping may have.

    `inner` holds the keys below each, and `spellings` maps each `folded` key to its right spelling.
    """

    inner: dict[str, "Keys | None"]
    spellings: dict[str, str]

    @classmethod
    def flat(cls, names: Iterable[str]) -> "Keys":
        return cls.of(dict.fromkeys(names))

    @classmethod
    def of(cls, inner: dict[str, "Keys | None"]) -> "Keys":
        return cls(inner, {folded(name): name for name in inner})


def folded(text: str) -> str:
    """Return the text in lower case, without spaces and separators."""
    return _folded(text[:_LONGEST_WORD])


@lru_cache(maxsize=1024)
def _folded(text: str) -> str:
    return "".join(unicodedata.normalize("NFKC", text).lower().split()).translate(_SEPARATORS)


def nearest(text: str, words: Collection[str], likeness: float) -> str | None:
    """Return the one of the `folded` `words` that is most like the text, if it is alike enough."""
    return next(iter(difflib.get_close_matches(folded(text), words, n=1, cutoff=likeness)), None)


@cache
def keys_of(struct: type) -> Keys | None:
    return _keys_in(inspect.type_info(struct))


def _keys_in(shape: inspect.Type) -> Keys | None:
    match shape:
        case inspect.StructType(fields=fields):
            return Keys.of({field.encode_name: _keys_in(field.type) for field in fields})
        case inspect.UnionType(types=types):
            return next(filter(None, map(_keys_in, types)), None)
        case inspect.CollectionType(item_type=item_type):
            return _keys_in(item_type)
    return None


def correct_keys(value: Any, keys: Keys | None) -> Iterator[str]:
    """Correct the spelling of keys in place, and yield a remark for each.

    An API server would refuse such keys. If we ignored them, a policy might leave a pod open.
    """
    if keys is None:
        return
    for mapping in value if isinstance(value, list) else (value,):
        for key in list(mapping) if isinstance(mapping, dict) else ():
            right = key if key in keys.inner else keys.spellings.get(folded(key or ""))
            if right is None:
                continue
            if right != key:
                if right in mapping:
                    yield f"the key {key!r} is ignored beside `{right}`"
                    continue
                mapping[right] = mapping.pop(key)
                yield f"the key {key!r} is read as `{right}`"
            if inner := keys.inner[right]:
                yield from correct_keys(mapping[right], inner)
