"""Samples of times and sizes, by measure and by contender."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

from bench.report import Result, scores_of

Samples = defaultdict[str, defaultdict[str, list[float]]]


def no_samples() -> Samples:
    return defaultdict(partial(defaultdict, list))


def costs(
    title: str, unit: str, samples: Mapping[str, Mapping[str, Sequence[float]]], baseline: str = ""
) -> list[Result]:
    return [
        Result(title, "wall", unit, measure, 4, scores_of(by_name, baseline), is_cost=True)
        for measure, by_name in samples.items()
    ]
