"""Implements `dpctl map`, which reads the pins itself and so works while the agent is down."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from control.dpctl.output import output_option, print_records
from control.state_dir import last_pin_folder
from dataplane.errors import DataplaneError, require_root


@click.group("map")
@click.option(
    "--bpffs-dir",
    type=click.Path(path_type=Path),
    envvar="DATAPLANE_BPFFS_DIR",
    help="The folder of pins, if not the one that the agent last used.",
)
@click.pass_context
def map_group(context: click.Context, bpffs_dir: Path | None) -> None:
    """Look into the BPF maps. Their fields are internals, and may change.

    \b
    Example:
      dpctl map list
    """
    context.obj = bpffs_dir or last_pin_folder(context.obj)


@contextmanager
def _reading(root: Path) -> Iterator[None]:
    require_root("read BPF maps")
    try:
        yield
    except FileNotFoundError:
        raise DataplaneError(
            f"no maps are pinned in {root}: no agent of this version has run here with the eBPF backend, "
            "or it used another --state-dir"
        ) from None
    except OSError as error:
        raise DataplaneError(f"cannot read the maps in {root}: {error.strerror}") from None


@map_group.command("list")
@output_option
@click.pass_obj
def list_maps(root: Path, output: str) -> None:
    """List the maps, with fill and capacity.

    \b
    Example:
      dpctl map list
    """
    from dataplane.ebpf.dump import summaries

    with _reading(root):
        found = summaries(root)
    print_records(found, output, ("NAME", "TYPE", "ENTRIES", "CAPACITY"), lambda each: [list(each.values())])


def _map_names(_context: click.Context, _parameter: click.Parameter, start: str) -> list[str]:
    from dataplane.layout import MAPS

    return [name for name in MAPS if name.startswith(start)]


@map_group.command()
@click.argument("name", shell_complete=_map_names)
@output_option
@click.pass_obj
def dump(root: Path, name: str, output: str) -> None:
    """Print the entries of the map NAME.

    \b
    Examples:
      dpctl map dump drops
      dpctl map dump flows -o json
    """
    from dataplane.ebpf.dump import entries
    from dataplane.layout import MAPS

    if name not in MAPS:
        raise click.BadParameter(f"{name!r} is none of {', '.join(MAPS)}", param_hint="NAME")
    with _reading(root):
        found = [{"key": key, "value": value} for key, value in entries(root, name)]
    print_records(found, output, ("KEY", "VALUE"), lambda each: [list(map(_compact, each.values()))])


def _compact(value: Any, nested: bool = False) -> str:
    if isinstance(value, dict):
        fields = " ".join(f"{name}={_compact(item, nested=True)}" for name, item in value.items())
        return f"{{{fields}}}" if nested else fields
    if isinstance(value, list):
        return f"[{' '.join(_compact(item, nested=True) for item in value)}]"
    return "-" if value is None else str(value)
