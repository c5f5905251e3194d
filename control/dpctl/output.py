"""Prints tables for people and JSON for scripts."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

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
    cells = [[_cell(value) for value in row] for row in (*([header] if header else []), *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    click.echo("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells))


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return ",".join(map(_cell, value)) or "-"
    return "-" if value is None else printable(str(value))
