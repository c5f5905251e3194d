"""Putting the plugin and its configuration where the container runtime looks for them."""

import json
import logging
import os
import stat
from contextlib import suppress
from enum import Enum, auto
from functools import lru_cache
from pathlib import Path
from typing import Any

from dataplane.cni.capabilities import CAPABILITIES
from dataplane.cni.protocol import VERSIONS
from dataplane.errors import DataplaneError
from dataplane.files import write_atomically

log = logging.getLogger(__name__)

PLUGIN_TYPE = "dataplane"
CONFLIST_NAME = "10-dataplane.conflist"
SHIM = Path(__file__).with_name("dataplane-cni")

_SHIM_MARK = b"The CNI plugin of dataplane-agent"  # ABOUT in shim.c
# For runtimes that do not read `cniVersions`, such as containerd 1.6. It is the oldest with CHECK.
_BASE_VERSION = "0.4.0"


class _Binary(Enum):
    MISSING = auto()
    CURRENT = auto()
    OUTDATED = auto()
    FOREIGN = auto()


def install_plugin(bin_dir: Path) -> bool:
    """Install the shim, and also as `loopback` unless the node has its own. True if anything changed."""
    plugin, loopback = bin_dir / PLUGIN_TYPE, bin_dir / "loopback"
    written = []
    try:
        if _classify(plugin) is not _Binary.CURRENT:
            bin_dir.mkdir(parents=True, exist_ok=True)
            write_atomically(plugin, _shim(), 0o755)
            written.append(plugin.name)
        if (found := _classify(loopback)) in (_Binary.MISSING, _Binary.OUTDATED):
            with suppress(FileExistsError):  # another installer was quicker
                write_atomically(loopback, _shim(), 0o755, replace=found is _Binary.OUTDATED)
                written.append(loopback.name)
    except OSError as error:
        raise DataplaneError(f"cannot install the CNI plugin in {bin_dir}: {error.strerror}") from error
    if written:
        log.info("installed %s in %s", " and ".join(written), bin_dir)
    return bool(written)


def installed_plugins(bin_dir: Path) -> list[Path]:
    """The plugins in `bin_dir` that are copies of our shim, of any version."""
    paths = (bin_dir / PLUGIN_TYPE, bin_dir / "loopback")
    return [path for path in paths if _classify(path) in (_Binary.CURRENT, _Binary.OUTDATED)]


def _shim() -> bytes:
    try:
        return SHIM.read_bytes()
    except FileNotFoundError:
        raise DataplaneError(
            f"the CNI plugin {SHIM} was not built, for lack of a C compiler with a static C library: "
            "install those (gcc and libc6-dev, or gcc and glibc-static), and then the package again"
        ) from None


def _classify(path: Path) -> _Binary:
    try:
        status = path.lstat()
    except FileNotFoundError:
        return _Binary.MISSING
    if not stat.S_ISREG(status.st_mode):
        return _Binary.FOREIGN
    return _classify_content(path, (status.st_ino, status.st_size, status.st_mode, status.st_ctime_ns))


@lru_cache(maxsize=8)
def _classify_content(path: Path, _revision: tuple[int, ...]) -> _Binary:
    """Compare a file with our shim. It is cached by revision, so a periodic check costs one `lstat`."""
    content = path.read_bytes()
    if content == _shim() and os.access(path, os.X_OK):
        return _Binary.CURRENT
    return _Binary.OUTDATED if _SHIM_MARK in content else _Binary.FOREIGN


def write_conflist(conf_dir: Path, state_dir: Path) -> bool:
    """Make sure that the conflist holds our entry, and keep all else in it. True if it was written."""
    path = conf_dir / CONFLIST_NAME
    try:
        conflist = _read_conflist(path)
        entry = next((plugin for plugin in conflist["plugins"] if plugin.get("type") == PLUGIN_TYPE), None)
        ours = _our_settings(state_dir, entry or {})
        if entry is None:
            conflist["plugins"].insert(0, ours)  # the others are chained to the interface that we make
        elif ours.items() <= entry.items():
            return False
        else:
            entry.update(ours)
        conf_dir.mkdir(parents=True, exist_ok=True)
        write_atomically(path, (json.dumps(conflist, indent=2, ensure_ascii=False) + "\n").encode(), 0o644)
    except OSError as error:
        raise DataplaneError(f"cannot write {path}: {error.strerror}") from error
    log.info("wrote %s", path)
    return True


def has_capability(conf_dir: Path, name: str) -> bool:
    """Whether the conflist offers a capability. It does unless the operator has turned it off."""
    try:
        plugins = _read_conflist(conf_dir / CONFLIST_NAME)["plugins"]
    except OSError:
        return True
    entry: dict[str, Any] = next((plugin for plugin in plugins if plugin.get("type") == PLUGIN_TYPE), {})
    return bool(_capabilities(entry)[name])


def _our_settings(state_dir: Path, entry: dict[str, Any]) -> dict[str, Any]:
    return {"type": PLUGIN_TYPE, "stateDir": str(state_dir.absolute()), "capabilities": _capabilities(entry)}


def _capabilities(entry: dict[str, Any]) -> dict[str, Any]:
    """The capabilities for our entry. One that the operator has turned off stays off."""
    chosen = entry.get("capabilities")
    return dict.fromkeys(CAPABILITIES, True) | (chosen if isinstance(chosen, dict) else {})


def _read_conflist(path: Path) -> dict[str, Any]:
    """What the file holds, or an empty list of plugins if no runtime could use that."""
    try:
        match json.loads(path.read_bytes()):
            case {"name": str(), "plugins": list(plugins)} as found if all(type(p) is dict for p in plugins):
                return dict(found)
        log.warning("replacing %s, which lacks a name or a list of plugins", path)
    except FileNotFoundError:
        pass
    except ValueError as error:
        log.warning("replacing %s, which is not JSON: %s", path, error)
    versions = VERSIONS[VERSIONS.index(_BASE_VERSION) :]
    return {"cniVersion": _BASE_VERSION, "cniVersions": versions, "name": PLUGIN_TYPE, "plugins": []}
