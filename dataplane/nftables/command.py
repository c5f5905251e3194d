"""Running nft. A process of its own gives back the memory that parsing a large table takes."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import IO

from dataplane.errors import DataplaneError

_LEAST_SECONDS, _BYTES_PER_SECOND = 30, 50_000
_CHECK_SECONDS = 300  # a check comes first, and waits for the kernel to load a dozen modules


def find_tool(name: str) -> str | None:
    """Also where only root's PATH leads."""
    return shutil.which(name) or shutil.which(name, path=os.pathsep.join(["/usr/sbin", "/sbin"]))


def run_nft(script: str, *, check_only: bool = False) -> None:
    """One transaction: the kernel takes all of it or nothing."""
    if not (nft := find_tool("nft")):
        raise DataplaneError("there is no nft command: install the package nftables, 1.0.6 or later")
    command = [nft, *(["--check"] if check_only else []), "--file", "-"]
    seconds = (_CHECK_SECONDS if check_only else _LEAST_SECONDS) + len(script) // _BYTES_PER_SECOND
    try:
        with (
            _holding(script) as file,
            subprocess.Popen(command, stdin=file, stdout=DEVNULL, stderr=PIPE, text=True) as process,
        ):
            try:
                _, complaints = process.communicate(timeout=seconds)
            except subprocess.TimeoutExpired:
                raise DataplaneError(f"nft did not end in {seconds} s: {_doing(process.pid)}") from None
            finally:
                process.kill()
    except OSError as error:
        raise DataplaneError(f"cannot run nft: {error}") from error
    if process.returncode != 0:
        raise DataplaneError(f"nft failed: {_first_error(complaints) or f'status {process.returncode}'}")


@contextmanager
def _holding(script: str) -> Iterator[IO[str]]:
    """Not a pipe: were the agent killed while it fills one, nft would commit the part that had come."""
    with os.fdopen(os.memfd_create("nft"), "w+") as file:
        file.write(script)
        file.seek(0)
        yield file


def _doing(pid: int) -> str:
    state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    return f"its state was {state}, and its wait channel {Path(f'/proc/{pid}/wchan').read_text()}"


def _first_error(complaints: str) -> str:
    """nft follows each error with the line that caused it."""
    lines = [line.strip() for line in complaints.strip().splitlines()[:2]]
    return ": ".join(line.rpartition("Error: ")[2][:200] for line in lines)
