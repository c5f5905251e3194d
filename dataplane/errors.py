"""The errors that users are meant to read."""

import os


class DataplaneError(Exception):
    """A fault whose message names the cause, so it is shown without a traceback."""


def require_root(action: str) -> None:
    if os.geteuid() != 0:
        raise DataplaneError(f"only root may {action}: use sudo")
