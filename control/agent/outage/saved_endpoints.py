"""The last endpoints of the API server's own Service, kept for an agent that starts while it has none."""

import logging
from collections.abc import Mapping
from pathlib import Path

import msgspec

from control.defaults import API_SERVICE_FILE
from control.model.exposure import Exposure, ExposureKind
from dataplane import files
from dataplane.addresses import parse_address
from dataplane.files import write_atomically
from dataplane.state import Endpoint, Frontend, FrontendKey, Protocol

log = logging.getLogger(__name__)

_VERSION = 1


class _Port(msgspec.Struct):
    address: str
    port: int
    protocol: Protocol
    endpoints: list[tuple[str, int]]


class _SavedFile(files.Versioned):
    ports: list[_Port]


class SavedApiEndpoints:
    """The file of those endpoints. The agent also works without it, so its faults are only logged."""

    def __init__(self, state_dir: Path) -> None:
        self._path = state_dir / API_SERVICE_FILE
        self._kept: Mapping[FrontendKey, Exposure] = {}

    def recall(self) -> dict[FrontendKey, Exposure]:
        try:
            return dict(map(_decode, files.decode(self._path.read_bytes(), _SavedFile, _VERSION).ports))
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, msgspec.DecodeError) as error:
            log.warning("cannot use %s: %s", self._path, error)
            return {}

    def keep(self, exposures: Mapping[FrontendKey, Exposure]) -> None:
        if exposures == self._kept:
            return
        self._kept = exposures
        ports = [
            _encode(key, each) for key, each in exposures.items() if each.kind is ExposureKind.CLUSTER_IP
        ]
        try:
            write_atomically(self._path, msgspec.json.encode(_SavedFile(_VERSION, ports)), 0o600)
        except OSError as error:
            log.warning("cannot write %s: %s", self._path, error.strerror)


def _encode(key: FrontendKey, exposure: Exposure) -> _Port:
    endpoints = sorted((str(address), port) for address, port in exposure.frontend.backends)
    return _Port(str(key.address), key.port, key.protocol, endpoints)


def _decode(stored: _Port) -> tuple[FrontendKey, Exposure]:
    key = FrontendKey(parse_address(stored.address), stored.port, stored.protocol)
    backends = frozenset(Endpoint(parse_address(address), port) for address, port in stored.endpoints)
    return key, Exposure(ExposureKind.CLUSTER_IP, Frontend(backends))
