"""Flows outlive a change of their table's size or layout."""

import pytest

from control.lab.traffic import eventually
from dataplane.ebpf.dump import summaries
from dataplane.ebpf.map_sizes import CONSTANT_OF
from dataplane.layout import CONSTANTS, PIN_SUFFIX
from dataplane.limits import Limits
from tests.harness.agents import OtherRelease, restart, status
from tests.harness.steady import steady_traffic, translated_paths, untranslated_paths

pytestmark = pytest.mark.long

VERSION = CONSTANTS["LAYOUT_VERSION"]


def pin_suffixes(node):
    return {pin.name[pin.name.rfind("_") :] for pin in node.bpffs_dir.iterdir() if not pin.is_dir()}


def test_no_flow_moves_in_a_resize_an_upgrade_to_another_layout_or_its_rollback(world, backend, tmp_path):
    if backend != "ebpf":
        pytest.skip("conntrack holds the netlink backend's flows")
    node, release = world.n1, OtherRelease(world.n1, tmp_path)
    release.replace("lib/layout.h", f"LAYOUT_VERSION {VERSION}", f"LAYOUT_VERSION {VERSION + 1}")
    release.replace("lib/layout.h", "    u64 packets;\n", "    u64 a_new_field;\n    u64 packets;\n")
    service = world.service(world.neighbour, world.remote, world.client)

    with steady_traffic(untranslated_paths(world) + translated_paths(world, service)):
        restart([node], "--max-flows=50000", "--max-frontends=999", "--max-backends=999")
        assert status(node)["flows"]["capacity"] == 50_000
        assert pin_suffixes(node) == {PIN_SUFFIX}

        restart([node], *(f"--limit={name}={2 * getattr(Limits, name)}" for name in CONSTANT_OF))
        assert {each["name"]: each["capacity"] for each in summaries(node.bpffs_dir)}[
            "pods"
        ] == 2 * Limits.pods

        restart([node], wrapper=release.wrapper)
        eventually(lambda: pin_suffixes(node) == {f"_v{VERSION + 1}"})

        restart([node])
        eventually(lambda: pin_suffixes(node) == {PIN_SUFFIX})
    assert len(list((node.bpffs_dir / "programs").iterdir())) == 1
    assert node.agent_log().count("migrated the flows") == 4
