"""The errors that users are meant to read."""


class DataplaneError(Exception):
    """A fault whose message names the cause, so it is shown without a traceback."""
