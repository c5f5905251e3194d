"""The types of parameters that several commands take."""

import re
from datetime import datetime
from typing import Any

import click

from dataplane.addresses import parse_address

PORT = click.IntRange(1, 65535)

_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_PART = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?)(ms|s|m|h|d|$)")
_LONGEST_SECONDS = 10**9


class Duration(click.ParamType[float]):
    """Seconds, from text such as `90s` or `1h30m`. A bare number is seconds too."""

    name = "duration"
    examples = "90s, 15m or 1h30m"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        text = str(value).strip().lower()
        parts = _PART.findall(text)
        if (
            not text
            or "".join(number + unit for number, unit in parts) != text
            or (parts[1:] and not parts[-1][1])
        ):
            self.fail(f"{value!r} is not like {self.examples}", param, ctx)
        seconds = sum(float(number) * _UNIT_SECONDS[unit or "s"] for number, unit in parts)
        if not seconds:
            self.fail("it must be more than zero", param, ctx)
        return float(min(seconds, _LONGEST_SECONDS))


class Since(Duration):
    """How many seconds ago something was, from a duration or a time. A time without a zone is local."""

    name = "time"
    examples = "15m, 1h30m or 2026-12-29T08:00:00Z"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        if "-" not in str(value)[1:]:
            return super().convert(value, param, ctx)
        try:
            moment = datetime.fromisoformat(value).astimezone()
        except (ValueError, OverflowError):
            self.fail(f"{value!r} is not like {self.examples}", param, ctx)
        if (seconds := (datetime.now().astimezone() - moment).total_seconds()) < 0:
            self.fail(f"{value} is in the future", param, ctx)
        return min(seconds, _LONGEST_SECONDS)


class IpAddress(click.ParamType[str]):
    """An address, in the form in which records have it."""

    name = "address"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        try:
            return str(parse_address(value.removeprefix("[").removesuffix("]")))
        except ValueError as error:
            self.fail(str(error), param, ctx)


class Name(click.ParamType[str]):
    """The name of a Kubernetes object, with what may precede it."""

    name = "name"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if not (value.isprintable() and 0 < len(value) <= 400):
            self.fail(f"{value[:400]!r} is not a name", param, ctx)
        return str(value)
