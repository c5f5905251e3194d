"""Parses YAML and JSON files into plain lists, dicts and scalars, within limits.

The parsers themselves turn bytes into text, and accept UTF-8 and UTF-16 with a byte order mark.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import yaml

from dataplane.limits import Limits

MAX_DEPTH = 100
_LETTERS_PER_VALUE = 32  # a long string counts as several values towards the limit on aliases

_NULLS = frozenset(("", "~", "null", "Null", "NULL"))
_NOT_SPACE = re.compile(r"\S")


class BrokenFileError(Exception):
    """A file cannot be used at all. The message gives the cause and, where known, the line."""

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(at_line(line, cause))


def at_line(line: int | None, text: str) -> str:
    return f"line {line}: {text}" if line else text


class Document(NamedTuple):
    """One top-level value of a file. `lines` maps the `id` of an object's dict to its line, if known."""

    value: Any
    line: int | None
    lines: dict[int, int]


def json_documents(data: bytes) -> list[Document]:
    """Parse a JSON file, in which several documents may follow each other, as jq writes them."""
    try:
        values = json.loads(data, cls=_JsonSequenceDecoder)
        msgspec.json.encode(values)  # objects are saved in this way later, so refuse now what would fail then
        return [Document(value, None, {}) for value in values]
    except UnicodeError as error:
        raise BrokenFileError(f"not UTF-8 or UTF-16 text: {error}") from None
    except json.JSONDecodeError as error:
        raise BrokenFileError(f"{error.msg} (column {error.colno})", error.lineno) from None
    except RecursionError:
        raise BrokenFileError(f"nested more than {MAX_DEPTH} levels deep") from None
    except ValueError as error:
        raise BrokenFileError(str(error)) from None


def yaml_documents(data: bytes, limits: Limits, *, keys_may_repeat: bool = False) -> Iterator[Document]:
    """Parse a YAML file. A repeated top-level key is an error, unless `keys_may_repeat`."""
    try:
        yield from _YamlReader(data, limits, keys_may_repeat).documents()
    except yaml.MarkedYAMLError as error:
        cause = str(error.problem)
        if "cannot start any token" in cause:
            cause += ", such as a tab, @ or `"
        elif error.context and error.context_mark:
            cause += f" {error.context} that begins on line {error.context_mark.line + 1}"
        raise BrokenFileError(cause, error.problem_mark.line + 1 if error.problem_mark else None) from None
    except yaml.reader.ReaderError as error:
        raise BrokenFileError(f"not UTF-8 or UTF-16 text: {error.reason} at byte {error.position}") from None


class _JsonSequenceDecoder(json.JSONDecoder):
    """Decodes a text into the list of all JSON values in it."""

    def decode(self, text: str, *_: Any) -> list[Any]:
        values, end = [], 0
        while start := _NOT_SPACE.search(text, end):
            value, end = self.raw_decode(text, start.start())
            values.append(value)
        return values


class _YamlReader:
    """Builds values from libyaml's events. Scalars stay text until a field says what they are.

    PyYAML's own loaders are several times slower, read the label `1.10` as 1.1, have no limit on
    aliases, and overflow the C stack on deep nesting.
    """

    def __init__(self, data: bytes, limits: Limits, keys_may_repeat: bool) -> None:
        self._limits, self._keys_may_repeat = limits, keys_may_repeat
        loader: Any = yaml.CBaseLoader(data)
        self._next = loader.get_event
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._lines: dict[int, int] = {}
        self._values = 0  # so far, with aliases expanded
        self._aliased_values = 0

    def documents(self) -> Iterator[Document]:
        while event := self._next():
            if type(event) is yaml.DocumentStartEvent:
                self._anchors, self._lines = {}, {}
                first = self._next()
                yield Document(self._value(first, 0), _line_of(first), self._lines)

    def _value(self, event: Any, depth: int) -> Any:
        kind = type(event)
        if kind is yaml.AliasEvent:
            return self._alias(event)
        before = self._values
        self._values += 1
        value: Any
        if kind is yaml.ScalarEvent:
            value = None if event.value in _NULLS and event.implicit[0] else event.value
            self._values += len(event.value) // _LETTERS_PER_VALUE
        elif depth >= MAX_DEPTH:
            raise BrokenFileError(f"nested more than {MAX_DEPTH} levels deep", _line_of(event))
        elif kind is yaml.MappingStartEvent:
            value = self._mapping(event, depth)
        else:
            value = []
            while type(element := self._next()) is not yaml.SequenceEndEvent:
                value.append(self._value(element, depth + 1))
        if event.anchor:
            self._anchors[event.anchor] = value, self._values - before
        return value

    def _mapping(self, start: Any, depth: int) -> dict[str | None, Any]:
        mapping: dict[str | None, Any] = {}
        while type(event := self._next()) is not yaml.MappingEndEvent:
            key = self._value(event, depth + 1)
            if isinstance(key, (dict, list)):
                raise BrokenFileError("a key is not text; is this an unrendered template?", _line_of(event))
            if depth == 0 and key in mapping and not self._keys_may_repeat:
                raise BrokenFileError(f"{key!r} appears twice; is a `---` missing?", _line_of(event))
            value = self._value(self._next(), depth + 1)
            if key == "<<":
                _merge(mapping, value, _line_of(event))
            else:
                mapping[key] = value
        if depth == 0 or "metadata" in mapping or "kind" in mapping:
            self._lines[id(mapping)] = _line_of(start)
        return mapping

    def _alias(self, event: Any) -> Any:
        if event.anchor not in self._anchors:
            raise BrokenFileError(f"the alias *{event.anchor} follows no finished anchor", _line_of(event))
        value, size = self._anchors[event.anchor]
        self._values += size
        self._aliased_values += size
        if self._aliased_values > (most := self._limits.manifest_aliases):
            flag = self._limits.flag("manifest_aliases")
            raise BrokenFileError(
                f"aliases expand to more than {most:,} values; raise {flag}", _line_of(event)
            )
        return value


def _merge(mapping: dict[str | None, Any], merged: Any, line: int) -> None:
    for other in merged if isinstance(merged, list) else [merged]:
        if not isinstance(other, dict):
            raise BrokenFileError("`<<` can merge only mappings", line)
        for key, value in other.items():
            mapping.setdefault(key, value)


def _line_of(event: Any) -> int:
    return int(event.start_mark.line) + 1
