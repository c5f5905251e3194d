"""Where the source tree is, for tests that read its files or run from it."""

from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
