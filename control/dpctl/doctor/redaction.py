"""Removes credentials from what goes into the archive of `dpctl dump`."""

import json
import re
from typing import Any

REMOVED = "<removed>"
# Any plugin may keep a credential under any name, so only what is known to be harmless stays.
_HARMLESS_CNI_FIELDS = {"bridge", "cniVersion", "cniVersions", "mtu", "name", "stateDir", "subnet", "type"}
_CNI_STRUCTURE = {"", "capabilities", "delegate", "delegates", "ipam", "plugins"}
_SECRET_SYSCTL = re.compile(r"secret|key")
_USER_IN_URL = re.compile(rb"(?<=://)[^/\s\"]+(?=@)")


def cni_configuration(content: bytes) -> Any:
    """Parse a CNI configuration, and remove every value that is not known to be harmless."""
    return _without_values(json.loads(content))


def _without_values(value: Any, field: str = "") -> Any:
    if isinstance(value, dict):
        if field not in _CNI_STRUCTURE:
            return REMOVED
        return {name: _without_values(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_values(item, field) for item in value]
    return value if field in _HARMLESS_CNI_FIELDS or isinstance(value, bool | None) else REMOVED


def is_secret_sysctl(name: str) -> bool:
    """Whether a sysctl holds a secret, as tcp_fastopen_key and stable_secret do."""
    return bool(_SECRET_SYSCTL.search(name))


def without_url_users(content: bytes) -> bytes:
    """Remove user names and passwords from URLs, since a message may quote the API server's."""
    return _USER_IN_URL.sub(REMOVED.encode(), content)
