"""Reading and writing the network sysctls of the calling thread's namespace.

`ensure` is for settings that end with a link of ours, or that are meant to stay. Any other is written with
`override`, which saves the original value so that a change of backend or an uninstall can restore it.
"""

import logging
import stat
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from dataplane import files
from dataplane.errors import DataplaneError
from dataplane.files import write_atomically
from dataplane.leftover import Leftover

log = logging.getLogger(__name__)

OVERRIDES_FILE = "sysctls.json"
OVERRIDES_VERSION = 1

_ROOT = Path("/proc/sys/net")


class _Override(msgspec.Struct):
    """A sysctl that the agent has changed. `owners` are the parts of the agent that need it so."""

    original: str
    ours: str
    owners: set[str] = msgspec.field(name="borrowers")


class _OverridesFile(files.Versioned):
    overrides: dict[str, _Override] = msgspec.field(name="loans")


_overrides: dict[str, _Override] = {}
_file: Path | None = None
_is_unsaved = False


def read(name: str) -> str:
    """Read a sysctl. `name` is a path below /proc/sys/net, since a link's name may hold dots."""
    with open(f"{_ROOT}/{name}", "rb", buffering=0) as file:  # noqa: PTH123 (cheaper than Path)
        return file.read().decode().strip()


def ensure(name: str, value: str) -> bool:
    """Write a sysctl only if it differs, since some writes reset other settings. True if it was written."""
    if read(name) == value:
        return False
    (_ROOT / name).write_text(value)
    return True


def load_overrides(state_dir: Path) -> None:
    """Take over the overrides that earlier agents saved, and save this process's in the same file."""
    global _file, _overrides
    _file = state_dir / OVERRIDES_FILE
    try:
        _overrides = files.decode(_file.read_bytes(), _OverridesFile, OVERRIDES_VERSION).overrides
    except FileNotFoundError:
        _overrides = {}
    except files.OtherVersionError as error:
        raise DataplaneError(f"cannot read {_file}: {error}") from None
    except (OSError, ValueError, msgspec.DecodeError) as error:  # not worth failing the start for
        log.warning("cannot read %s, so an uninstall will not restore the sysctls: %s", _file, error)
        _overrides = {}


def override(name: str, value: str, owner: str = "node") -> bool:
    """Save a sysctl's original value, and then `ensure` the new one. A backend gives its name as `owner`."""
    found, entry = read(name), _overrides.get(name)
    if entry is None and found == value:
        return False
    if entry is None or owner not in entry.owners or entry.ours != value:
        entry = entry or _Override(found, value, set())
        _overrides[name] = _Override(entry.original, value, entry.owners | {owner})
        _save()
    return ensure(name, value)


def restore(name: str, owner: str) -> None:
    """End `owner`'s override of a sysctl, if it has one."""
    if name in _overrides and owner in _overrides[name].owners:
        _release(name, owner)


def is_writable(name: str) -> bool:
    """Whether a sysctl can be written. One of the whole machine is read-only outside its first namespace."""
    return bool((_ROOT / name).stat().st_mode & stat.S_IWUSR)


def is_overridden(name: str) -> bool:
    return name in _overrides


def leftovers(owner: str) -> list[Leftover]:
    """The sysctls that `owner` has yet to restore."""
    return [
        Leftover("sysctl", f"net/{name}", partial(_release, name, owner))
        for name, entry in reversed(_overrides.items())
        if owner in entry.owners
    ]


def _release(name: str, owner: str) -> None:
    """Drop one owner. The last restores the original value, unless someone else has changed it since."""
    entry = _overrides[name]
    entry.owners.remove(owner)
    if not entry.owners:
        with suppress(FileNotFoundError):  # its link has gone
            if read(name) == entry.ours:
                ensure(name, entry.original)
        del _overrides[name]
    _save()


def ensure_overrides_saved() -> None:
    """Write the file of overrides again if the last write failed, or someone has removed it."""
    if _file and _overrides and (_is_unsaved or not _file.exists()):
        _save()


def _save() -> None:
    """Write the file of overrides. A failure is only logged: a full disk must not stop forwarding."""
    global _is_unsaved
    try:
        if _file:
            write_atomically(_file, msgspec.json.encode(_OverridesFile(OVERRIDES_VERSION, _overrides)), 0o600)
    except OSError as error:
        if not _is_unsaved:
            log.warning("cannot write %s: %s", _file, error.strerror)
        _is_unsaved = True
    else:
        _is_unsaved = False
