"""The ways in which a request to the API server fails, in words."""

from http import HTTPStatus

import msgspec

_LONGEST_RETRY_AFTER = 60


class ApiError(Exception):
    """A request failed. `code` is the HTTP status, if the server gave one.

    `retry_after` is how many seconds the server wants to be left alone, cut to what a node can afford.
    """

    def __init__(self, message: str, code: int | None = None, retry_after: float = 0) -> None:
        super().__init__(message)
        self.code = code
        self.retry_after = max(0, min(retry_after, _LONGEST_RETRY_AFTER))

    @property
    def is_transient(self) -> bool:
        """Whether the same request may succeed later, or with a fresh token."""
        return self.code is None or self.code == HTTPStatus.UNAUTHORIZED or self.code >= 500


class _StatusDetails(msgspec.Struct, frozen=True, rename="camel"):
    retry_after_seconds: int = 0


class _Status(msgspec.Struct):
    message: str = ""
    code: int | None = None
    details: _StatusDetails | None = None


def error_from_status(body: bytes, code: int | None = None, retry_after: float = 0) -> ApiError:
    """Make an error from a Status object, or from any other text that a proxy on the way has sent."""
    try:
        status = msgspec.json.decode(body, type=_Status)
    except (msgspec.DecodeError, UnicodeError):
        status = _Status(" ".join(body.decode(errors="replace").split()))
    code = code or status.code
    retry_after = retry_after or (status.details.retry_after_seconds if status.details else 0)
    return ApiError(f"{status.message} (HTTP {code})", code, retry_after)


def root_cause(error: BaseException) -> str:
    """Describe a fault in words that stay the same: urllib3's own messages hold memory addresses."""
    while not isinstance(error, OSError) and (inner := error.__cause__ or error.__context__):
        error = inner
    if isinstance(error, OSError):
        return error.strerror or str(error)
    return "the connection broke"
