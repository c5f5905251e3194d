"""What the agent and the plugin both need of the Kubernetes client's configuration."""

import re
from typing import Any

from kubernetes.config import ConfigException


def authorization(configuration: Any) -> dict[str, str]:
    # A token file usually ends in a newline, which the client passes on.
    values = [setting["value"].strip() for setting in configuration.auth_settings().values()]
    if not all(value.isascii() and value.isprintable() for value in values):
        raise ConfigException("the token is not one line of ASCII")
    return {"Authorization": values[0]} if values else {}


def cause_of(error: Exception) -> str:
    """Say why credentials could not be loaded. The client checks no types, so a bad file raises anything."""
    if isinstance(error, (TypeError, AttributeError, KeyError)):
        return "it does not have the form of a kubeconfig"
    # The client names an entry of a kubeconfig by quoting all of it, secrets included.
    return re.sub(r" in \S*/\{.*", "", " ".join(str(error).split()))
