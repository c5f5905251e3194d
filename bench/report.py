"""From the rates of each round to medians, tables and JSON."""

import os
import platform
import statistics
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path

import msgspec
from rich import box
from rich.console import Console
from rich.table import Table

from bench.contenders import BASELINE
from bench.methods import SLICE_SECONDS


class Figure(msgspec.Struct, frozen=True):
    """A median and its `spread`, which is half the interquartile range as a share of the median."""

    median: float
    spread: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Figure":
        lower, median, upper = statistics.quantiles(samples, n=4, method="inclusive")
        return cls(median, (upper - lower) / 2 / median if median else 0.0)


class Score(msgspec.Struct, frozen=True):
    """One contender's rate. `ratio` compares it with the baseline round by round, so that drift cancels."""

    rate: Figure
    ratio: Figure | None


class Result(msgspec.Struct, frozen=True):
    """One row of the report: every contender's score in one measurement."""

    path: str
    method: str
    unit: str
    workload: str
    family: int
    scores: dict[str, Score]
    is_cost: bool = False  # less is better


def scores_of(rates: Mapping[str, Sequence[float]], baseline: str = BASELINE) -> dict[str, Score]:
    def ratio(name: str) -> Figure | None:
        if name == baseline or baseline not in rates:
            return None
        return Figure.of([own / base for own, base in zip(rates[name], rates[baseline], strict=True) if base])

    return {name: Score(Figure.of(samples), ratio(name)) for name, samples in rates.items()}


def print_json(results: Sequence[Result], rounds: int) -> None:
    document = {"machine": _machine(), "rounds": rounds, "sliceSeconds": SLICE_SECONDS, "results": results}
    print(msgspec.json.format(msgspec.json.encode(document)).decode())


def print_tables(results: Sequence[Result], rounds: int) -> None:
    console = Console(highlight=False, markup=False, width=120)
    for (path, unit), group in groupby(results, lambda result: (result.path, result.unit)):
        console.print(f"\n{path}: {unit}", style="bold")
        console.print(_table(list(group)))
    console.print(
        f"\nUnless stated, medians of {rounds} rounds. ± is half the interquartile range."
        f" A stream operation is 64 KiB on average.\n{_machine()}"
    )


def _table(results: Sequence[Result]) -> Table:
    """The baseline's rate, and the others as multiples of it. Without the baseline, rates."""
    table = Table("workload", "family", box=box.SIMPLE_HEAD, show_edge=False)
    for name in results[0].scores:
        table.add_column(name, justify="right")
    for result in results:
        cells = map(_cost_cell if result.is_cost else _cell, result.scores.values())
        table.add_row(result.workload, f"IPv{result.family}", *cells)
    return table


def _cost_cell(score: Score) -> str:
    cost = f"{score.rate.median:,.{2 if score.rate.median < 100 else 0}f} ±{score.rate.spread:3.0%}"
    return f"{cost} (1/{1 / score.ratio.median:.1f})" if score.ratio and score.ratio.median else cost


def _cell(score: Score) -> str:
    if score.ratio:
        return f"{score.ratio.median:.2f}x ±{score.ratio.spread:3.0%}"
    return f"{score.rate.median:,.0f} ±{score.rate.spread:3.0%}"


def _machine() -> str:
    fields = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    model = next((value.strip() for name, _, value in fields if name.strip() == "model name"), None)
    return f"{model or platform.machine()}, {os.cpu_count()} cores, Linux {platform.release()}"
