"""Running nft. A process of its own gives back the memory that parsing a large table takes."""

import os
import shutil
import subprocess

from dataplane.errors import DataplaneError

_TIMEOUT_SECONDS = 120


def find_tool(name: str) -> str | None:
    """Also where only root's PATH leads."""
    return shutil.which(name) or shutil.which(name, path=os.pathsep.join(["/usr/sbin", "/sbin"]))


def run_nft(script: str, *, check_only: bool = False) -> None:
    """One transaction: the kernel takes all of it or nothing."""
    if not (nft := find_tool("nft")):
        raise DataplaneError("there is no nft command: install the package nftables, 1.0.6 or later")
    command = [nft, *(["--check"] if check_only else []), "--file", "-"]
    try:
        done = subprocess.run(command, input=script, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise DataplaneError(f"cannot run nft: {error}") from error
    if done.returncode != 0:
        raise DataplaneError(f"nft failed: {_first_error(done.stderr) or f'status {done.returncode}'}")


def _first_error(complaints: str) -> str:
    """nft follows each error with the line that caused it."""
    lines = [line.strip() for line in complaints.strip().splitlines()[:2]]
    return ": ".join(line.rpartition("Error: ")[2][:200] for line in lines)
