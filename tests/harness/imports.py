"""Reads which modules the files of a source tree import, without running them."""

import ast
from importlib.util import resolve_name


def imports_under(root, folder):
    """Yield (importer, imported) as dotted names. `from a import b` counts as an import of `a.b`."""
    for file in sorted((root / folder).rglob("*.py")):
        importer = ".".join(file.relative_to(root).with_suffix("").parts)
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from ((importer, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), importer.rpartition(".")[0])
                yield from ((importer, f"{module}.{alias.name}") for alias in node.names)


def is_within(name, *packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)
