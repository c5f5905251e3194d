"""Users' text, made fit to be part of a rule's or a group's name."""

import hashlib
from collections.abc import Sequence

_LONGEST_LIST, _LONGEST_HEAD = 200, 80


def well_formed(text: str) -> str:
    """JSON can spell half a character, which UTF-8 cannot. It becomes U+FFFD, as in an API server."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def abridged(words: Sequence[str]) -> str:
    """Of bounded length, and distinct for distinct lists of words that have no comma or space."""
    text = ",".join(words)
    if len(text) <= _LONGEST_LIST:
        return text
    head = text[:_LONGEST_HEAD].rsplit(",", 1)[0]
    return f"{head},... ({len(words)} in all, {hashlib.blake2b(text.encode(), digest_size=12).hexdigest()})"
