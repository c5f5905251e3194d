"""The destinations towards which pods keep their own address."""

import logging
from functools import lru_cache
from ipaddress import ip_network
from pathlib import Path

from control.agent.masquerade.config import MasqueradeConfig, parse_masquerade_config
from control.agent.startup.flag_types import FlagError
from control.agent.startup.options import Options
from control.sources.documents import BrokenFileError
from dataplane.addresses import DEFAULT_ROUTE, Network
from dataplane.limits import Limits
from dataplane.problems import Problems, one_line

log = logging.getLogger(__name__)

_FLAG = "--masquerade-config"
# In a mounted ConfigMap: the name that ip-masq-agent's DaemonSet gives the file, then the key's own.
_NAMES_IN_FOLDER = ("ip-masq-agent", "config")
_LARGEST_FILE = 1 << 20  # as much as a ConfigMap holds


class NonMasqueradeCidrs:
    """The networks that the flags and the file exempt from masquerade. A broken file raises FlagError."""

    def __init__(self, options: Options, problems: Problems) -> None:
        self._path, self._limits, self._problems = options.masquerade_config, options.limits, problems
        listed = [cidr for cidrs in options.non_masquerade_cidr for cidr in cidrs]
        switched_off = [
            ip_network(DEFAULT_ROUTE[version]) for version in DEFAULT_ROUTE.keys() - options.masquerade
        ]
        self.networks = self._by_flags = frozenset[Network](listed + switched_off)
        self._last_read: MasqueradeConfig | None = None
        if self._path:
            try:
                self._take(_read(self._path, self._limits))
            except BrokenFileError as error:
                raise FlagError(f"{_FLAG} {self._path}: {error}") from None
            if not _file_at(self._path).exists():
                log.warning("%s %s has no file yet, so ip-masq-agent's defaults apply", _FLAG, self._path)

    def follow(self) -> bool:
        """Read the file again, and return whether `networks` has changed."""
        if self._path is None:
            return False
        try:
            config = _read(self._path, self._limits)
        except BrokenFileError as error:
            self._problems.set(_FLAG, f"{_FLAG} {self._path}: {error}; what it last said stays in force")
            return False
        # An editor may empty or remove the file for a moment, so a reading counts the second time.
        before, is_steady, self._last_read = self.networks, config == self._last_read, config
        if is_steady:
            self._take(config)
        return self.networks != before

    def _take(self, config: MasqueradeConfig) -> None:
        self.networks = self._by_flags | config.unmasqueraded
        self._problems.set(
            _FLAG,
            *(f"{_FLAG} {self._path}: the unknown key {key!r} is ignored" for key in config.unknown_keys),
        )


def _file_at(path: Path) -> Path:
    if not path.is_dir():
        return path
    return next(filter(Path.exists, (path / name for name in _NAMES_IN_FOLDER)), path / _NAMES_IN_FOLDER[0])


def _read(path: Path, limits: Limits) -> MasqueradeConfig:
    """Read the configuration. A missing file gives the defaults, since an optional ConfigMap has none."""
    try:
        file = _file_at(path)
        if not file.exists():
            return parse_masquerade_config(b"", limits)
        if not file.is_file() or file.stat().st_size > _LARGEST_FILE:
            raise BrokenFileError("it is not a regular file of at most 1 MiB")
        outcome = _outcome_of(file.read_bytes(), limits)
    except OSError as error:
        raise BrokenFileError(str(error.strerror)) from None
    if isinstance(outcome, str):
        raise BrokenFileError(outcome)
    return outcome


@lru_cache(maxsize=1)
def _outcome_of(content: bytes, limits: Limits) -> MasqueradeConfig | str:
    """The configuration, or why it is broken. It is cached, since the loop asks every second."""
    try:
        return parse_masquerade_config(content, limits)
    except BrokenFileError as error:
        return one_line(str(error))
