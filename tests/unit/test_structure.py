"""Rules of the source tree that nothing else would notice being broken."""

import json
import re
import subprocess
import sys
from pathlib import Path

from control.agent.startup.options import COMMAND
from dataplane.ebpf.load.migration import fields_of
from dataplane.layout import ENUMS, MAPS, parse_enums
from tests.harness.checkout import CHECKOUT


def test_dpctl_starts_without_the_heavy_libraries():
    probe = "import sys, control.dpctl.main; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", probe], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "click" in loaded
    assert not {"kubernetes", "pyroute2", "rich", "yaml"}.intersection(loaded)


# A flow's fields are migrated by name, so only one that may start from zero can be renamed.
RENAMED_FIELDS = {"edition": "version", "reviewed": "valid_epoch"}


def test_what_the_release_pinned_keeps_its_layout():
    """Anything else needs a new version, and with that, a migration."""
    text = Path(__file__).with_name("layout_v1.json").read_text()
    released = json.loads(re.sub("|".join(RENAMED_FIELDS), lambda name: RENAMED_FIELDS[name[0]], text))
    for name, members in released["enums"].items():
        assert ENUMS[name][: len(members)] == members
    for name, (kind, *sides) in released["maps"].items():
        spec = MAPS[name]
        assert spec.type == kind
        if name == "flows" and spec.pin != "flows_v1":  # they are migrated by the names of their fields
            sizes = {path: size for path, (_, size) in fields_of(spec.value).items()}
            assert sizes.items() >= {path: size for path, (_, size) in sides[1][1].items()}.items()
            continue
        for layout, (size, fields) in zip((spec.key, spec.value), sides, strict=True):
            assert layout.size == size, name
            assert fields_of(layout).items() >= fields.items(), name


def test_an_enums_last_member_needs_no_comma():
    text = "enum reason {\n    DROP_NO_ROUTE, // see DROP_OTHER\n    DROP_LAST\n};"
    assert parse_enums(text) == {"reason": ["no_route", "last"]}


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_docs_links_lead_somewhere_and_an_index_lists_every_page():
    readme, pages = CHECKOUT / "README.md", set(CHECKOUT.glob("docs/**/*.md"))
    links = [
        (page, (page.parent / (path or page.name)).resolve(), anchor)
        for page in (readme, CHECKOUT / "CHANGELOG.md", *pages)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    ]
    broken = [
        f"{page.name} -> {target.name}#{anchor}"
        for page, target, anchor in links
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ]
    assert broken == []
    assert pages - {target for page, target, _ in links if page.name == "README.md"} == set()


def defined_in(file):
    python, c = r"^\s*(?:def|class) (\w+)|^(\w+)(?::.*)? = ", r"^\w.*?(\w+)(?:\(| \{)"
    found = re.finditer(python if file.suffix == ".py" else c, file.read_text(), re.MULTILINE)
    return {match[match.lastindex] for match in found}


def test_the_code_that_the_docs_link_to_has_the_names_that_they_give():
    links = [
        (text, page.parent / path)
        for page in CHECKOUT.glob("docs/internals/*.md")
        for text, path in re.findall(r"\[`([^`]+)`\]\(([^)]+\.(?:py|c|h))\)", page.read_text())
    ]
    assert links
    missing = [
        text
        for text, file in links
        if not set(re.findall(r"\w+", text)) <= {file.stem, "struct", "enum", *defined_in(file)}
    ]
    assert missing == []


def test_the_docs_list_every_flag():
    flags = {flag for option in COMMAND.params for flag in (*option.opts, *option.secondary_opts)}
    table = [
        line.split("|")[1]
        for line in (CHECKOUT / "docs/reference/flags.md").read_text().splitlines()
        if "|" in line
    ]
    assert set(re.findall(r"--[a-z][a-z0-9-]+", "".join(table))) == flags - {"--version"}
