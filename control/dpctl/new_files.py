"""Creating the files that commands write for the user."""

import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from dataplane.errors import DataplaneError


def default_name(stem: str, suffix: str) -> str:
    """A name in the current folder, or in the temporary one if that is read-only, as in the agent's pod."""
    name = f"{stem}-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}{suffix}"
    return name if os.access(".", os.W_OK) else str(Path(tempfile.gettempdir(), name))


@contextmanager
def created(name: str) -> Iterator[BinaryIO]:
    """Open a new file, never over another or through a symbolic link, and remove it if writing fails.

    `-` is standard output.
    """
    if name == "-":
        yield sys.stdout.buffer
        return
    try:
        file = open(name, "xb", opener=lambda path, flags: os.open(path, flags, 0o600))  # noqa: SIM115
        try:
            with file:
                yield file
        except BaseException:
            Path(name).unlink()
            raise
    except FileExistsError:
        raise DataplaneError(f"{name} exists already: name another file, or - for standard output") from None
    except OSError as error:
        raise DataplaneError(f"cannot write {name}: {error.strerror}") from None
