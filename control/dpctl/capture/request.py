"""What to capture, and the bounds that every capture has."""

from typing import Annotated

import msgspec

MOST_PACKETS, MOST_SECONDS = 10_000_000, 3600


class CaptureRequest(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`pod` is namespace/name. The capture ends after `count` packets or `seconds`, whichever is first."""

    pod: str
    count: Annotated[int, msgspec.Meta(ge=1, le=MOST_PACKETS)]
    seconds: Annotated[float, msgspec.Meta(gt=0, le=MOST_SECONDS)]
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)] | None = None
