"""Which traffic leaves under the node's address."""

import pytest

from control.lab.traffic import ask, eventually
from tests.harness.agents import problem, restart
from tests.harness.steady import reached
from tests.harness.world import PORT

pytestmark = pytest.mark.long


@pytest.fixture
def unmasqueraded(world):
    """Tells in which families the internet, which here has routes to pods, sees a pod's own address."""
    routes = [f"{world.n1.pod_cidr(family)} via {world.n1.address(family)}" for family in world.families]
    world.outside.ip(f"route add {route}" for route in routes)

    def families():
        seen = {f: ask(world.client, world.internet[f], PORT, timeout=10).source for f in world.families}
        assert all(seen[f] in (world.client.address(f), world.n1.address(f)) for f in seen)
        return {family for family in seen if seen[family] == world.client.address(family)}

    yield families
    world.outside.ip(f"route del {route}" for route in routes)


def test_flags_exempt_ranges_and_families(world, unmasqueraded):
    assert unmasqueraded() == set()
    for flags, environment, expected in (
        (["--non-masquerade-cidr=203.0.113.0/24,198.18.0.0/15"], {}, {4}),
        (["--log-level=info"], {"DATAPLANE_NON_MASQUERADE_CIDR": "203.0.114.0/24,2001:db8::/64"}, {6}),
        (["--masquerade=ipv6"], {}, {4}),
        (["--masquerade=none"], {}, {4, 6}),
    ):
        restart([world.n1], *flags, env=environment)
        assert unmasqueraded() == expected, flags
    # The peer would answer a pod's own address through the tunnel, so strict rp_filter drops the question.
    for family in world.families:
        assert reached(world.client, world.n2.address(family)).source == world.n1.address(family)


def test_the_config_file_is_followed(world, unmasqueraded, tmp_path):
    file = tmp_path / "ip-masq-agent"
    file.write_text("nonMasqueradeCIDRs:\n  - 203.0.113.0/24\nresyncInterval: 60s\n")
    restart([world.n1], f"--masquerade-config={file}")
    assert unmasqueraded() == {4}
    file.write_text("nonMasqueradeCIDRs: [2001:db8::/200]")
    assert "2001:db8::/200" in problem(world.n1, str(file))
    assert unmasqueraded() == {4} and world.n1.is_ready()
    file.write_text('{"nonMasqueradeCIDRs": ["2001:db8::/64"]}')
    eventually(lambda: unmasqueraded() == {6}, 20)
