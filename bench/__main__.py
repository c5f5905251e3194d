"""The benchmark's command line."""

import compileall
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import click

from bench import (
    api_growth,
    big_tcp,
    cluster_view,
    cni,
    dns_cache,
    domain_names,
    encryption,
    flow_log,
    forwarding,
    growth,
    memory,
    newer_kernel,
    policy,
    report,
    scrape,
    services,
)
from bench.load import WORKLOADS
from bench.methods import METHODS
from bench.paths import PATHS
from bench.report import Result
from bench.suite import Selection, run_suite
from control.lab import machine, sandbox
from dataplane.errors import DataplaneError
from tests.harness.vm.emulator import is_guest


def _subset(flag: str, parameter: str, rows: Mapping[str, object]) -> Callable[[Any], Any]:
    """An option that picks rows of a table by name, and by default all."""
    return click.option(
        flag,
        parameter,
        type=click.Choice(list(rows)),
        multiple=True,
        callback=lambda _context, _option, names: [rows[name] for name in rows if name in (names or rows)],
        help="Repeatable. By default, all.",
    )


@click.command()
@_subset(
    "--suite",
    "suites",
    {
        "pods": run_suite,
        "big-tcp": big_tcp.run_suite,
        "node-port": forwarding.run_suite,
        "flow-log": flow_log.run_suite,
        "dns": dns_cache.run_suite,
        "policy": policy.run_suite,
        "domain-names": domain_names.run_suite,
        "scrape": scrape.run_suite,
        "services": services.run_suite,
        "growth": growth.run_suite,
        "api-growth": api_growth.run_suite,
        "memory": memory.run_suite,
        "cni": cni.run_suite,
        "cluster-view": cluster_view.run_suite,
        "encryption": encryption.run_suite,
        "newer-kernel": newer_kernel.run_suite,
    },
)
@_subset("--contender", "contenders", {row.name: row.name for path in PATHS for row in path.contenders})
@_subset("--path", "paths", {row.name: row for row in PATHS})
@_subset("--method", "methods", {row.name: row for row in METHODS})
@_subset("--workload", "workloads", {row.name: row for row in WORKLOADS})
@_subset("--family", "families", {"4": 4, "6": 6})
@click.option("--rounds", type=click.IntRange(min=3), default=21, show_default=True)
@click.option("-o", "--output", type=click.Choice(["table", "json"]), default="table", show_default=True)
def main(output: str, suites: list[Callable[[Selection], Iterable[Result]]], **choices: Any) -> None:
    """Compare the agent with kube-proxy and with bare nodes.

    The suite `node-port` has contenders of its own, and takes only --family and --rounds.
    The suite `flow-log` takes only --family, and measures seven rounds of a second.
    The suite `big-tcp` takes --family, --method and --rounds.
    The suite `dns` takes --family, --method and up to nine --rounds.
    The suites `policy` and `domain-names` take --family, --method, --workload and --rounds.
    The suites `encryption` and `newer-kernel` take --family and --workload.
    The suite `cni` takes --rounds, and the others nothing.

    \b
    Example:
      make bench ARGS="--suite pods --method cpu --workload small-udp --family 4 -o json"
    """
    plan = Selection(**choices)
    results: list[Result] = []
    try:
        if not sandbox.is_inside():
            machine.require_namespaces()
            sys.exit(sandbox.run([sys.executable, "-m", "bench", *sys.argv[1:]]))
        if not is_guest():  # whose files are read-only
            _write_bytecode()
        for suite in suites:
            results += suite(plan)
    except DataplaneError as error:
        raise click.ClickException(str(error)) from None
    finally:
        if results:  # a suite that fails does not cost those before it
            (report.print_json if output == "json" else report.print_tables)(results, plan.rounds)


def _write_bytecode() -> None:
    """As the image has it. Else, under PYTHONDONTWRITEBYTECODE, each start would compile the Python too."""
    for package in ("control", "dataplane"):
        compileall.compile_dir(Path(__file__).parents[1] / package, quiet=1)


if __name__ == "__main__":
    main()
