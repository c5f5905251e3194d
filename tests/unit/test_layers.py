"""The directions in which imports may go."""

import pytest

from tests.harness.checkout import CHECKOUT
from tests.harness.imports import imports_under, is_within

# A layer may import only itself and those listed before it.
# "dataplane" and "control" stand for the modules directly in those folders.
LAYERS = (
    "dataplane",
    "dataplane.kernel",
    "dataplane.node",
    "dataplane.cni",
    "dataplane.drops",
    "dataplane.policy",
    "dataplane.dns",
    "dataplane.ebpf",
    "dataplane.nftables",
    "control",
    "control.model",
    "control.sources",
    "control.agent",
    "control.lab",
    "control.dpctl",
    "tests.harness",
    "bench",
)
# Neither of a pair may import the other.
INDEPENDENT = (("dataplane.ebpf", "dataplane.nftables"), ("control.agent", "control.dpctl.doctor"))
ROOTS = ("dataplane", "control", "bench", "tests")

# All that the model may import, besides itself. None of it does I/O.
PURE = (
    *("collections", "contextlib", "dataclasses", "datetime", "enum", "functools", "hashlib", "ipaddress"),
    *("itertools", "msgspec", "re", "typing", "urllib.parse", "zlib"),
    *("dataplane.addresses", "dataplane.claims", "dataplane.domain_names", "dataplane.limits"),
    *("dataplane.policy_state", "dataplane.state"),
)


def rank(module):
    """The position of the module's layer. Test files come after every layer."""
    layers = [layer for layer in LAYERS if is_within(module, layer)]
    return LAYERS.index(max(layers, key=len)) if layers else len(LAYERS)


def is_allowed(importer, imported):
    if not is_within(imported, *ROOTS):
        return True
    if is_within(imported, "tests") and not is_within(imported, "tests.harness"):
        return False
    for pair in INDEPENDENT:
        for one, other in (pair, pair[::-1]):
            if is_within(importer, one) and is_within(imported, other):
                return False
    return rank(imported) <= rank(importer)


def violations(root):
    return [
        f"{importer} imports {imported}"
        for folder in ROOTS
        for importer, imported in imports_under(root, folder)
        if not is_allowed(importer, imported)
    ]


def test_every_import_goes_in_an_allowed_direction():
    assert violations(CHECKOUT) == []


def test_every_folder_has_its_place_among_the_layers():
    files = [file for half in ("dataplane", "control") for file in (CHECKOUT / half).glob("*/**/*.py")]
    assert {".".join(file.relative_to(CHECKOUT).parts[:2]) for file in files} - set(LAYERS) == set()


def test_dataplane_never_imports_control():
    packages = {imported.partition(".")[0] for _, imported in imports_under(CHECKOUT, "dataplane")}
    assert packages & {"control", "dataplane"} == {"dataplane"}


def test_the_model_imports_nothing_that_does_io():
    imported = {imported for _, imported in imports_under(CHECKOUT, "control/model")}
    assert {name for name in imported if not is_within(name, "control.model", *PURE)} == set()


@pytest.mark.parametrize(
    ("file", "line"),
    [
        ("dataplane/state.py", "from dataplane.kernel import links"),
        ("dataplane/kernel/links.py", "from dataplane import node"),
        ("dataplane/kernel/links.py", "from ..node import veth"),
        ("dataplane/ebpf/backend.py", "import dataplane.nftables.table"),
        ("dataplane/nftables/backend.py", "def late(): from dataplane.ebpf.maps import Map"),
        ("dataplane/nftables/backend.py", "import control.defaults"),
        ("control/model/services.py", "from control.sources import source"),
        ("control/agent/main.py", "from control.dpctl.doctor import run"),
        ("control/dpctl/doctor/run.py", "from control.agent import main"),
        ("control/lab/demo.py", "from tests.harness import world"),
        ("bench/suite.py", "from tests.unit.test_loop import helper"),
        ("tests/harness/world.py", "from bench import paths"),
        ("tests/unit/test_one.py", "from tests.unit.test_other import *"),
        ("tests/bpf/test_one.py", "from .conftest import rig"),
    ],
)
def test_a_planted_import_is_found(tmp_path, file, line):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(line)
    assert len(violations(tmp_path)) == 1
