"""Collects the node's state into the archive of `dpctl dump`."""

import io
import json
import os
import subprocess
import tarfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from control.dpctl.client import ask_agent
from control.dpctl.doctor.checks.cni import configurations
from control.dpctl.doctor.context import CheckContext
from control.dpctl.doctor.redaction import cni_configuration, is_secret_sysctl, without_url_users
from control.dpctl.doctor.run import run_checks
from dataplane.cni.ipam import STATE_FILE
from dataplane.ebpf import dump as maps
from dataplane.errors import DataplaneError
from dataplane.kernel import rtnl_read
from dataplane.kernel.netfilter import listing
from dataplane.kernel.netfilter.command import find_tool
from dataplane.layout import MAPS
from dataplane.node.firewall import legacy

FOLDER = "dataplane-dump"

_TIMEOUT_SECONDS = 30
_MOST_MAP_ENTRIES = 20_000
_SYSCTLS = Path("/proc/sys/net")
_COMMANDS = {
    "links": "ip -details -statistics link",
    "addresses": "ip address",
    "routes-ipv4": "ip -4 route show table all",
    "routes-ipv6": "ip -6 route show table all",
    "rules-ipv4": "ip -4 rule",
    "rules-ipv6": "ip -6 rule",
    "neighbours": "ip neighbour show nud all",
    "fdb": "bridge fdb",
    "qdiscs": "tc -statistics qdisc",
}
_QUERIES = {
    "status": "status",
    "services": "services",
    "pods": "pods",
    "nodes": "nodes",
    "policies": "policies",
    "flows": "recent-flows",
}

Part = tuple[str, Callable[[], Any]]
"""A file's name, and what reads its content: bytes, or a value to be written as JSON."""


def write_archive(file: BinaryIO, context: CheckContext) -> dict[str, str]:
    """Write the archive. Returns the reason for each part that is missing, as its unread.json does."""
    unread = {}
    with tarfile.open(fileobj=file, mode="w|gz") as archive:
        for name, read in _parts(context):
            try:
                content = read()
            except Exception as error:  # it is on a broken node that the rest is needed most
                unread[name] = str(error)
            else:
                _add(archive, name, content)
        _add(archive, "unread.json", unread)
    return unread


def _add(archive: tarfile.TarFile, name: str, content: Any) -> None:
    if not isinstance(content, bytes):
        content = json.dumps(content, indent=2, default=str).encode() + b"\n"
    content = without_url_users(content)
    member = tarfile.TarInfo(f"{FOLDER}/{name}")
    member.size, member.mode, member.mtime = len(content), 0o600, int(time.time())
    archive.addfile(member, io.BytesIO(content))


def _parts(context: CheckContext) -> Iterator[Part]:
    yield "versions.json", _versions
    for name, query in _QUERIES.items():
        yield f"{name}.json", partial(_ask, context, query)
    yield "doctor.json", partial(run_checks, context)
    yield STATE_FILE, (context.state_dir / STATE_FILE).read_bytes
    for name, command in _COMMANDS.items():
        yield f"{name}.txt", partial(_output, *command.split())
    yield "nftables.txt", partial(listing.ruleset, partial(_output, "nft"))
    # Running one that has no tables would load its kernel module.
    for program in (family.program for family in legacy.FAMILIES if legacy.table_names(family)):
        yield f"{program}.txt", partial(_output, f"{program}-save")
    yield "tc-filters.txt", _filters
    yield "sysctls.txt", _sysctls
    yield from _cni_parts(context.cni_conf_dir)
    if context.snapshot is None or context.snapshot.backend == "ebpf":
        yield from _map_parts(context.pins)


def _versions() -> dict[str, str]:
    system = os.uname()
    return {"dpctl": version("dataplane-agent"), "kernel": system.release, "machine": system.machine}


def _ask(context: CheckContext, query: str) -> Any:
    """Query the agent. If it gave no snapshot, only `status` is tried, which a stuck loop does not delay."""
    if context.snapshot is None and query != "status":
        raise DataplaneError(context.snapshot_error)
    return ask_agent(context.state_dir, query, timeout=_TIMEOUT_SECONDS)


def _output(program: str, *arguments: str) -> bytes:
    if not (tool := find_tool(program)):
        raise DataplaneError(f"there is no {program} command")
    done = subprocess.run([tool, *arguments], capture_output=True, timeout=_TIMEOUT_SECONDS)
    if done.returncode:
        raise DataplaneError(f"{program} failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout


def _filters() -> bytes:
    sections = []
    for link in rtnl_read.links().values():
        for hook in ("ingress", "egress"):
            try:
                shown = _output("tc", "filter", "show", "dev", link.name, hook)
            except DataplaneError as error:  # its pod may just have ended
                shown = os.fsencode(f"{error}\n")
            sections.append(os.fsencode(f"# {link.name} {hook}\n") + shown)
    return b"".join(sections)


def _sysctls() -> bytes:
    lines = []
    for folder, _, names in os.walk(_SYSCTLS):
        for path in (Path(folder, name) for name in names if not is_secret_sysctl(name)):
            with suppress(OSError):  # some can only be written
                lines.append(b"%s = %s\n" % (bytes(path.relative_to(_SYSCTLS)), path.read_bytes().strip()))
    return b"".join(sorted(lines))


def _cni_parts(folder: Path) -> Iterator[Part]:
    """Yield the CNI configurations, redacted. Other files there, such as kubeconfigs, are only named."""
    yield "cni-files.json", lambda: sorted(path.name for path in folder.iterdir())
    with suppress(OSError):  # the list of files has noted it
        for path in configurations(folder):
            yield f"cni/{path.name}", partial(_redacted, path)


def _redacted(path: Path) -> Any:
    return cni_configuration(path.read_bytes())


def _map_parts(pins: Path) -> Iterator[Part]:
    yield "maps.json", partial(maps.summaries, pins)
    for name in MAPS if os.path.exists(pins) else ():  # noqa: PTH110, since Path.exists may raise
        yield f"maps/{name}.json", partial(_entries, pins, name)


def _entries(pins: Path, name: str) -> dict[str, Any]:
    found = list(islice(maps.entries(pins, name), _MOST_MAP_ENTRIES + 1))
    return {
        "truncated": len(found) > _MOST_MAP_ENTRIES,
        "entries": [{"key": key, "value": value} for key, value in found[:_MOST_MAP_ENTRIES]],
    }
