"""The C sources, which lie beside the Python packages both in a checkout and in the wheel."""

import re
from pathlib import Path

SOURCE_FOLDER = Path(__file__).resolve().parents[1] / "bpf"

_LOCAL_INCLUDE = re.compile(r'#include "(.+)"')
_PROGRAM = re.compile(r"^int (\w+)\(struct (\w+) ", re.MULTILINE)


def joined_source(unit: str) -> str:
    """Joins a C file and its includes into one text.

    bcc finds map calls and programs only in its main text. `#line` directives keep its errors pointing at the
    right file.
    """
    return "\n".join(_expand(SOURCE_FOLDER / unit, set()))


def program_types(source: str) -> dict[str, str]:
    """Each program's name, and bcc's name for its type."""
    return {
        name: {"__sk_buff": "SCHED_CLS", "xdp_md": "XDP"}[context]
        for name, context in _PROGRAM.findall(source)
    }


def _expand(file: Path, seen: set[Path]) -> list[str]:
    if file in seen:
        return []
    seen.add(file)
    name = file.relative_to(SOURCE_FOLDER)
    lines = [f'#line 1 "{name}"']
    for number, line in enumerate(file.read_text().splitlines(), start=1):
        if included := _LOCAL_INCLUDE.match(line):
            lines += [*_expand(file.parent / included[1], seen), f'#line {number + 1} "{name}"']
        else:
            lines.append(line)
    return lines
