"""Asking the agent."""

import json
import socket
from pathlib import Path
from typing import Any

from control.defaults import QUERY_SOCKET
from dataplane.errors import DataplaneError

_TIMEOUT = 60


def ask_agent(state_dir: Path, query: str) -> Any:
    path = state_dir / QUERY_SOCKET
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_TIMEOUT)
            connection.connect(str(path))
            connection.sendall(f"{query}\n".encode())
            answer = json.load(connection.makefile("rb"))
    except PermissionError:
        raise DataplaneError(f"only root may ask the agent at {path}: use sudo") from None
    except (FileNotFoundError, ConnectionRefusedError):
        raise DataplaneError(
            f"no agent answers at {path}. Start dataplane-agent or give its --state-dir; "
            "`dpctl lab up` makes a cluster to try"
        ) from None
    except (OSError, json.JSONDecodeError) as error:
        raise DataplaneError(f"the agent at {path} gave no answer: {error}") from None
    if "error" in answer:
        raise DataplaneError(answer["error"])
    return answer["result"]
