"""Objects from the API server."""

from control.sources.api.source import ApiSource
from control.sources.api.watch import Tuning

__all__ = ["ApiSource", "Tuning"]
