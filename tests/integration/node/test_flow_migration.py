"""Flows outlive a change of their table's size or layout."""

import pytest

from control.lab.traffic import eventually
from dataplane.ebpf.dump import summaries
from dataplane.ebpf.map_sizes import CONSTANT_OF
from dataplane.layout import CONSTANTS
from dataplane.limits import Limits
from tests.harness.agents import OtherRelease, restart, status
from tests.harness.steady import steady_traffic, translated_paths, untranslated_paths

pytestmark = pytest.mark.long

VERSIONS = {name: CONSTANTS[name] for name in ("LAYOUT_VERSION", "FLOW_LAYOUT_VERSION")}
OUR_SUFFIXES = {f"_v{version}" for version in VERSIONS.values()}


def pin_suffixes(node):
    return {pin.name[pin.name.rfind("_") :] for pin in node.bpffs_dir.iterdir() if not pin.is_dir()}


def test_no_flow_moves_in_a_resize_an_upgrade_to_another_layout_or_its_rollback(world, backend, tmp_path):
    if backend != "ebpf":
        pytest.skip("conntrack holds the netlink backend's flows")
    node, release = world.n1, OtherRelease(world.n1, tmp_path)
    for name, version in VERSIONS.items():
        release.replace("lib/layout.h", f"#define {name} {version}", f"#define {name} 99")
    release.replace("lib/layout.h", "    u64 packets;\n", "    u64 a_new_field;\n    u64 packets;\n")
    service = world.service(world.neighbour, world.remote, world.client)

    with steady_traffic(untranslated_paths(world) + translated_paths(world, service)):
        restart([node], "--max-flows=50000", "--max-frontends=999", "--max-backends=999")
        assert status(node)["flows"]["capacity"] == 50_000
        assert pin_suffixes(node) == OUR_SUFFIXES

        restart([node], *(f"--limit={name}={2 * getattr(Limits, name)}" for name in CONSTANT_OF))
        assert {each["name"]: each["capacity"] for each in summaries(node.bpffs_dir)}[
            "pods"
        ] == 2 * Limits.pods

        restart([node], wrapper=release.wrapper)
        eventually(lambda: pin_suffixes(node) == {"_v99"})

        restart([node])
        eventually(lambda: pin_suffixes(node) == OUR_SUFFIXES)
    assert len(list((node.bpffs_dir / "programs").iterdir())) == 1
    assert node.agent_log().count("migrated the flows") == 4
