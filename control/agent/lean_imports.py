"""Importing only the needed parts of two libraries, whose `__init__` files import all that they have.

That would take 20 MB on every node. Import this before either library.
"""

import importlib
import importlib.util
import sys
from collections.abc import Mapping
from typing import Any

# By package, the module that defines each name which the agent takes from it.
_HOMES: dict[str, dict[str, str]] = {
    "pyroute2": {
        "IPRoute": ".iproute.linux",
        "NetlinkError": ".netlink.exceptions",
        "WireGuard": ".netlink.generic.wireguard",
    },
    "pyroute2.iproute": {},
    "kubernetes": {},
    "kubernetes.config": {"ConfigException": ".config_exception"},
    "kubernetes.utils": {},
}


def _defer(package: str, homes: Mapping[str, str]) -> None:
    """Register a package without running its `__init__`, until someone wants a name that only that gives."""
    spec = importlib.util.find_spec(package)
    assert spec and spec.loader
    module, loader = importlib.util.module_from_spec(spec), spec.loader

    def find(name: str) -> Any:
        if name in homes:
            return getattr(importlib.import_module(homes[name], package), name)
        if name.startswith("__"):
            raise AttributeError(name)
        if importlib.util.find_spec(f"{package}.{name}"):
            return importlib.import_module(f"{package}.{name}")
        del module.__getattr__
        loader.exec_module(module)
        return getattr(module, name)

    vars(module)["__getattr__"] = find
    sys.modules[package] = module


for _package, _homes in _HOMES.items():
    if _package not in sys.modules:
        _defer(_package, _homes)
