"""The DEL requests that the shim left in a folder while the agent was down."""

import logging
from collections.abc import Callable
from pathlib import Path

from dataplane.cni.protocol import CniError, Request, parse_request
from dataplane.problems import printable

log = logging.getLogger(__name__)

NOTES_FOLDER = "deleted"


def apply_notes(state_dir: Path, delete: Callable[[Request], None]) -> None:
    """Pass each note to `delete`. A note stays until that has returned, so a kill loses none."""
    for note in list((state_dir / NOTES_FOLDER).glob("[!.]*")):  # hidden ones are still being written
        try:
            request = parse_request(note.read_bytes())
        except CniError as error:
            log.warning("dropping the DEL note %r: %s", note.name, printable(str(error)))
        else:
            delete(request)
        note.unlink()
