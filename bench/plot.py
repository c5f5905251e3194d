"""Draws the plot of docs/reference/performance.md: `python -m bench.plot results.json plot.svg`."""

from pathlib import Path

import click
import matplotlib
import msgspec
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.report import Result

# The title of each path's panel.
_PANELS = {
    "across-nodes": "Across nodes",
    "same-node": "On one node",
    "vxlan": "Over VXLAN",
    "masquerade": "Masquerade",
}
_BARS = {"agent": ("eBPF", "#0b6bcb"), "fallback": ("Netlink", "#a9b4bf")}
_THICKNESS = 0.38


class _Run(msgspec.Struct):
    results: list[Result]


@click.command()
@click.argument("results", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("picture", type=click.Path(dir_okay=False, path_type=Path))
def main(results: Path, picture: Path) -> None:
    """Draw the IPv4 figures per CPU-second from what `make bench ARGS="--suite pods -o json"` printed."""
    try:
        run = msgspec.json.decode(results.read_bytes(), type=_Run)
    except msgspec.DecodeError as error:
        raise click.ClickException(f"{results} is not the benchmark's JSON: {error}") from None
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure = Figure(figsize=(9.5, 3), layout="constrained")
    panels = figure.subplots(ncols=len(_PANELS), sharex=True, sharey=True)
    for axes, (path, title) in zip(panels, _PANELS.items(), strict=True):
        rows = [row for row in run.results if (row.path, row.method, row.family) == (path, "cpu", 4)]
        _draw(axes, rows)
        axes.axvline(1, color="#c2410c", linestyle="--", linewidth=1, label="kube-proxy")
        axes.set_title(title)
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.supxlabel("Operations per CPU-second, as a multiple of kube-proxy's", fontsize="medium")
    figure.savefig(picture, metadata={"Date": None, "Creator": None})


def _draw(axes: Axes, rows: list[Result]) -> None:
    for shift, (name, (label, colour)) in zip((-0.5, 0.5), _BARS.items(), strict=True):
        ratios = {
            place + shift * _THICKNESS: ratio.median
            for place, row in enumerate(rows)
            if name in row.scores and (ratio := row.scores[name].ratio)
        }
        bars = axes.barh(list(ratios), list(ratios.values()), _THICKNESS, color=colour, label=label)
        axes.bar_label(bars, fmt="%.2f", label_type="center", color="white" if name == "agent" else "black")
    axes.set_yticks(range(len(rows)), [row.workload for row in rows])
    axes.spines[["top", "right"]].set_visible(False)


if __name__ == "__main__":
    main()
