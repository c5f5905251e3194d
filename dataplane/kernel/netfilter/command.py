"""Runs the nft program. A process of its own gives back the memory that parsing a large table takes."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import IO

from dataplane.errors import DataplaneError
from dataplane.kernel.netfilter import nfnetlink
from dataplane.kernel.netfilter.syntax import deletion_of

_LEAST_SECONDS, _BYTES_PER_SECOND = 30, 50_000
_CHECK_SECONDS = 300  # a check comes first, and waits for the kernel to load a dozen modules

_TABLE = re.compile(r"\b(?:table|chain|rule|set|map|element|counter) (\w+ \w+)")
_CACHE_FILTER = "cache_filter"  # the name of an empty chain and an empty set in each table


def find_tool(name: str) -> str | None:
    """Finds a program on PATH, or in the sbin folders that only root's PATH has."""
    return shutil.which(name) or shutil.which(name, path=os.pathsep.join(["/usr/sbin", "/sbin"]))


def run_nft(script: str, *, check_only: bool = False) -> None:
    """Runs `script` as one transaction on one table: the kernel takes all of it or nothing.

    nft does not read the sets' elements, so a set of ranges must be flushed and filled anew to change it.
    """
    if table := _TABLE.search(script):
        if script == deletion_of(table[1]) and not check_only:
            _delete(table[1])
            return
        script += _cache_filter(script, table[1])
    if not (nft := find_tool("nft")):
        raise DataplaneError("there is no nft command: install the package nftables, 1.0.6 or later")
    command = [nft, "--terse", *(["--check"] if check_only else []), "--file", "-"]
    seconds = (_CHECK_SECONDS if check_only else _LEAST_SECONDS) + len(script) // _BYTES_PER_SECOND
    try:
        with (
            _memory_file(script) as file,
            subprocess.Popen(command, stdin=file, stdout=DEVNULL, stderr=PIPE, text=True) as process,
        ):
            try:
                _, errors = process.communicate(timeout=seconds)
            except subprocess.TimeoutExpired:
                raise DataplaneError(
                    f"nft did not end in {seconds} s: {_process_state(process.pid)}"
                ) from None
            finally:
                process.kill()
    except OSError as error:
        raise DataplaneError(f"cannot run nft: {error}") from error
    if process.returncode != 0:
        raise DataplaneError(f"nft failed: {_first_error(errors) or f'status {process.returncode}'}")


def _cache_filter(script: str, table: str) -> str:
    """Returns the commands to end a script with, which keep nft from reading other tables.

    Before it writes, nft reads every set on the node, and up to 1.1.1 it crashes on those that a later one
    has made (kubernetes#136786). Only a `list` at the end narrows what it reads.
    """
    name = f"{table} {_CACHE_FILTER}"
    additions = f"\nadd chain {name}\nadd set {name} {{ typeof meta mark; }}"
    if script.startswith(deletion_of(table)):  # not even this table's sets, whoever made them
        return f"{additions}\nlist set {name}\n"
    # In 1.0.6 only `list ruleset` makes --terse spare the reading of elements. It prints nothing here.
    return f"{additions if script.startswith('add table') else ''}\nlist ruleset arp\nlist chain {name}\n"


def _delete(table: str) -> None:
    """Deletes a table over netlink. nft cannot, since `_cache_filter` would have nothing left to list."""
    try:
        nfnetlink.delete_table(*table.split())
    except OSError as error:
        raise DataplaneError(f"cannot delete the table {table}: {error}") from error


@contextmanager
def _memory_file(script: str) -> Iterator[IO[str]]:
    """Yields a file that holds `script`.

    A pipe would not do: were the agent killed while it fills one, nft would commit the part that had come.
    """
    with os.fdopen(os.memfd_create("nft"), "w+") as file:
        file.write(script)
        file.seek(0)
        yield file


def _process_state(pid: int) -> str:
    state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    return f"its state was {state}, and its wait channel {Path(f'/proc/{pid}/wchan').read_text()}"


def _first_error(errors: str) -> str:
    """Returns nft's first error, with the line of the script that nft prints after it."""
    lines = [line.strip() for line in errors.strip().splitlines()[:2]]
    return ": ".join(line.rpartition("Error: ")[2][:200] for line in lines)
