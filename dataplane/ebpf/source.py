"""The C sources, which lie beside the Python packages both in a checkout and in the wheel."""

import re
from pathlib import Path

SOURCE_FOLDER = Path(__file__).resolve().parents[2] / "bpf"

_LOCAL_INCLUDE = re.compile(r'#include "(.+)"')
_PROGRAM = re.compile(r"^int (\w+)\(struct __sk_buff ", re.MULTILINE)


def joined_source() -> str:
    """One text, as bcc finds map calls and programs only there. Errors still name the right line."""
    return "\n".join(_expand(SOURCE_FOLDER / "datapath.c", set()))


def program_names(source: str) -> list[str]:
    return _PROGRAM.findall(source)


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
