"""Network sysctls of the calling thread's namespace."""

from pathlib import Path

_ROOT = Path("/proc/sys/net")


def read(name: str) -> str:
    """`name` is a path below /proc/sys/net, since a link's name may hold dots."""
    return (_ROOT / name).read_text().strip()


def ensure(name: str, value: str) -> bool:
    """Write only if it differs, since some writes reset other settings. True if it did."""
    if read(name) == value:
        return False
    (_ROOT / name).write_text(value)
    return True
