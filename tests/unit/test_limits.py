import re

import click
import pytest

from control.agent.startup.options import parse_options
from dataplane.ebpf.map_sizes import FLAGS, default_flows
from dataplane.layout import MAPS
from dataplane.limits import LIMIT_RANGES, Limits
from tests.harness.checkout import CHECKOUT

DOCS = CHECKOUT / "docs/reference/limits.md"


def test_the_docs_give_every_limit_with_its_default(monkeypatch):
    options = parse_options([])
    flags = ("--max-frontends", "--max-backends", "--max-service-series")
    defaults = {flag: getattr(options, flag[2:].replace("-", "_")) for flag in flags}
    monkeypatch.setattr("dataplane.ebpf.map_sizes.kube_proxy_connections", lambda: 131_072)
    defaults["--max-flows"] = default_flows()
    defaults |= {name: limit.default for name, limit in LIMIT_RANGES.items()}
    rows = re.findall(r"^\| `([a-z_-]+)`(?: †)? \| ([\d,]+) \|", DOCS.read_text(), re.MULTILINE)
    assert {name: int(default.replace(",", "")) for name, default in rows} == defaults


def test_a_flag_sizes_every_map_that_can_fill():
    unsized = {spec.capacity for spec in MAPS.values() if not spec.capacity.isdecimal()} - FLAGS.keys()
    assert unsized <= {"MAX_FLOW_KEYS", "MAX_EXTRA_KEYS", "FLOW_SHARES", "MAX_DROP_REASONS"}


def test_limits_are_read_as_people_write_them(monkeypatch):
    monkeypatch.setenv("DATAPLANE_LIMIT", "pods=16Ki, records-bytes = 8Mi,")
    assert parse_options([]).limits == Limits(default_flows(), pods=16384, records_bytes=8 << 20)
    assert parse_options(["--limit=pods=1,links=2", "--limit", "pods=3k"]).limits == Limits(
        default_flows(), pods=3000, links=2
    )


@pytest.mark.parametrize("name", LIMIT_RANGES)
def test_only_a_limit_whose_docs_say_so_must_be_a_power_of_two(name):
    (row,) = re.findall(rf"^\| `{name}`.*", DOCS.read_text(), re.MULTILINE)
    odd = LIMIT_RANGES[name].default + 1
    if "power of two" in row:
        with pytest.raises(click.UsageError, match="must be a power of two"):
            parse_options([f"--limit={name}={odd}"])
    else:
        assert parse_options([f"--limit={name}={odd}"]).limits == Limits(default_flows(), **{name: odd})
