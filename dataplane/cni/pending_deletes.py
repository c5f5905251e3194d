"""The DELs that the shim saves as files while the agent is away."""

import logging
from collections.abc import Callable
from pathlib import Path

from dataplane.cni.protocol import CniError, CniRequest, parse_request
from dataplane.problems import printable

log = logging.getLogger(__name__)

PENDING_DELETES_FOLDER = "deleted"


def apply_pending_deletes(state_dir: Path, delete: Callable[[CniRequest], None]) -> None:
    """Pass each DEL that the shim saved while the agent was away to `delete`.

    A file is removed only once `delete` has returned, so an agent that is killed loses none.
    """
    folder = state_dir / PENDING_DELETES_FOLDER
    for file in list(folder.glob("[!.]*")):  # hidden ones are still being written
        try:
            request = parse_request(file.read_bytes())
        except CniError as error:
            log.warning("dropping the pending DEL %r: %s", file.name, printable(str(error)))
        else:
            delete(request)
        file.unlink()
