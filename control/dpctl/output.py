"""Prints tables for people and JSON for scripts."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import click

from dataplane.problems import printable

Record = dict[str, Any]
Rows = Iterable[Sequence[Any]]

output_option = click.option(
    "-o",
    "--output",
    type=click.Choice(["table", "json"]),
    default="table",
    help="A table, or JSON for scripts.",
)


Command = TypeVar("Command", bound=Callable[..., Any])


def all_of(*decorators: Callable[[Any], Any]) -> Callable[[Command], Command]:
    """Join several of click's decorators into one, so that dpctl and the plugin can share them."""

    def decorate(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def error_text(program: str, error: Exception) -> str:
    return f"{program}: " + "\n".join(map(printable, str(error).split("\n")))


def warn(text: str) -> None:
    """Say something on standard error, after the program's name."""
    click.echo(f"{click.get_current_context().find_root().info_name}: {printable(text)}", err=True)


@contextmanager
def until_reader_leaves() -> Iterator[None]:
    """End quietly on Ctrl-C, or when the reader of standard output has had enough."""
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it once more


def counted(number: int, noun: str) -> str:
    return f"{number or 'No'} {noun}{'' if number == 1 else 's'}"


def size_text(count: float) -> str:
    for unit in ("", "k", "M", "G", "T"):
        if count < 999.5:
            return f"{count:.3g}{unit}"
        count /= 1000
    return f"{count:.0f}P"


def duration_text(seconds: float) -> str:
    if seconds < 1:
        return f"{max(0, seconds) * 1000:.0f}ms"
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f}{unit}"
    return f"{seconds:.3g}s"


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2, default=str))


def print_records(
    records: list[Record], output: str, header: Sequence[str], rows_of: Callable[[Record], Rows]
) -> None:
    if output == "json":
        print_json(records)
    else:
        print_table((row for record in records for row in rows_of(record)), header)


def print_table(rows: Rows, header: Sequence[str] = ()) -> None:
    """Print plain columns, as kubectl does. Nothing is cut or wrapped, so grep and awk work."""
    cells = [[cell_text(value) for value in row] for row in (*([header] if header else []), *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    click.echo("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells))


def cell_text(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return ",".join(map(cell_text, value)) or "-"
    return "-" if value is None else printable(str(value))
