"""Checks that the container runtime will call our CNI plugin."""

import re
from collections.abc import Iterator
from pathlib import Path

from control.dpctl.doctor.context import CheckContext
from control.dpctl.doctor.findings import Finding, shell
from dataplane.cni.install import CONFLIST_NAME, PLUGIN_TYPE

SUFFIXES = (".conf", ".conflist", ".json")

# Multus and Istio put a file of their own first, which leads to ours.
_LEADS_TO_US = re.compile(rf'"{PLUGIN_TYPE}"|{re.escape(CONFLIST_NAME)}"')


def configurations(folder: Path) -> list[Path]:
    """List the CNI configurations, in the order in which runtimes try them."""
    return sorted(path for path in folder.glob("*") if path.suffix in SUFFIXES and path.is_file())


def check_cni_config(context: CheckContext) -> Iterator[Finding]:
    folder = context.cni_conf_dir.absolute()
    found = configurations(folder)
    if folder / CONFLIST_NAME not in found:
        yield Finding(
            f"there is no {folder / CONFLIST_NAME}, so new pods do not get this network",
            "The agent writes it once it is ready. If it uses another folder, give dpctl --cni-conf-dir.",
        )
    for path in found:
        if path.name >= CONFLIST_NAME or _LEADS_TO_US.search(path.read_text(errors="replace")):
            return
        yield Finding(
            f"{path} sorts before {CONFLIST_NAME}, so new pods get their network from it",
            "Remove the CNI that writes it, set the file aside, and recreate the pods that it served.",
            shell("mv", "--backup=numbered", path, f"{path}.disabled"),
        )
