"""The agent's log."""

import json
import logging
from datetime import datetime, timezone

from dataplane.problems import printable


def _timestamp(record: logging.LogRecord) -> str:
    moment = datetime.fromtimestamp(record.created, timezone.utc)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        # Further lines are indented, so that no name from the cluster can pass for a record.
        text = "\n    ".join(map(printable, super().format(record).split("\n")))
        return f"{_timestamp(record)} {record.levelname.lower():<7} {text}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level, message = record.levelname.lower(), super().format(record)
        return json.dumps({"time": _timestamp(record), "level": level, "message": message})


def configure_logging(level: str, form: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if form == "json" else _Text())
    logging.basicConfig(level=logging.ERROR, handlers=[handler])  # libraries: some log credentials
    for package in ("control", "dataplane", "__main__"):
        logging.getLogger(package).setLevel(level.upper())
