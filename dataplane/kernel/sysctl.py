"""Network sysctls of the calling thread's namespace.

`ensure` is for settings that end with a link of ours, or that are meant to stay. Any other is taken
with `override`, so that a change of backend or an uninstall can give it back.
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
LEDGER_VERSION = 1

_ROOT = Path("/proc/sys/net")


class Loan(msgspec.Struct):
    original: str
    ours: str
    borrowers: set[str]


class _Ledger(files.Versioned):
    loans: dict[str, Loan]


_loans: dict[str, Loan] = {}
_ledger: Path | None = None
_is_unsaved = False


def read(name: str) -> str:
    """`name` is a path below /proc/sys/net, since a link's name may hold dots."""
    with open(f"{_ROOT}/{name}", "rb", buffering=0) as file:  # noqa: PTH123 (an idle agent does little else)
        return file.read().decode().strip()


def ensure(name: str, value: str) -> bool:
    """Write only if it differs, since some writes reset other settings. True if it did."""
    if read(name) == value:
        return False
    (_ROOT / name).write_text(value)
    return True


def load_overrides(state_dir: Path) -> None:
    """Take over the loans of earlier agents, and record this process's beside them."""
    global _ledger, _loans
    _ledger = state_dir / OVERRIDES_FILE
    try:
        _loans = files.decode(_ledger.read_bytes(), _Ledger, LEDGER_VERSION).loans
    except FileNotFoundError:
        _loans = {}
    except files.OtherVersionError as error:
        raise DataplaneError(f"cannot read {_ledger}: {error}") from None
    except (OSError, ValueError, msgspec.DecodeError) as error:  # the node needs its agent more
        log.warning("cannot read %s, so an uninstall will not restore the sysctls: %s", _ledger, error)
        _loans = {}


def override(name: str, value: str, borrower: str = "node") -> bool:
    """`ensure`, once the original value is on record. A backend gives its own name as `borrower`."""
    found, loan = read(name), _loans.get(name)
    if loan is None and found == value:
        return False
    if loan is None or borrower not in loan.borrowers or loan.ours != value:
        loan = loan or Loan(found, value, set())
        _loans[name] = Loan(loan.original, value, loan.borrowers | {borrower})
        _save()
    return ensure(name, value)


def restore(name: str, borrower: str) -> None:
    """Nothing happens unless `borrower` has it."""
    if name in _loans and borrower in _loans[name].borrowers:
        _give_back(name, borrower)


def is_writable(name: str) -> bool:
    """Outside the machine's first namespace, the kernel shows a setting of the whole machine as read-only."""
    return bool((_ROOT / name).stat().st_mode & stat.S_IWUSR)


def is_overridden(name: str) -> bool:
    return name in _loans


def leftovers(borrower: str) -> list[Leftover]:
    """What `borrower` has yet to give back."""
    return [
        Leftover("sysctl", f"net/{name}", partial(_give_back, name, borrower))
        for name, loan in reversed(_loans.items())
        if borrower in loan.borrowers
    ]


def _give_back(name: str, borrower: str) -> None:
    """The last borrower restores the original, unless someone has set a value of their own since."""
    loan = _loans[name]
    loan.borrowers.remove(borrower)
    if not loan.borrowers:
        with suppress(FileNotFoundError):  # its link has gone
            if read(name) == loan.ours:
                ensure(name, loan.original)
        del _loans[name]
    _save()


def ensure_overrides_saved() -> None:
    """Write it again if that failed, or someone has removed it."""
    if _ledger and _loans and (_is_unsaved or not _ledger.exists()):
        _save()


def _save() -> None:
    """A full folder must not keep the node from forwarding."""
    global _is_unsaved
    try:
        if _ledger:
            write_atomically(_ledger, msgspec.json.encode(_Ledger(LEDGER_VERSION, _loans)), 0o600)
    except OSError as error:
        if not _is_unsaved:
            log.warning("cannot write %s: %s", _ledger, error.strerror)
        _is_unsaved = True
    else:
        _is_unsaved = False
