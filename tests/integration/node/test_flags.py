"""A bad value stops the agent before it changes anything."""

import click
import pytest

from control.agent.startup.options import parse_options
from control.lab.cluster import Lab
from tests.harness.agents import PATIENCE
from tests.harness.node_contents import snapshot

pytestmark = pytest.mark.long

BAD_VALUES = [
    ("--backend", "iptables"),
    ("--routing", "bgp"),
    ("--vxlan-port", "65536"),
    ("--vxlan-id", "0"),
    ("--uplink", "a/b"),
    ("--mtu", "jumbo"),
    ("--mtu", "100"),
    ("--pod-link", "macvlan"),
    ("--nodeport-addresses", "10.0.0.0/33"),
    ("--masquerade", "ipv5"),
    ("--masquerade", "none,ipv4"),
    ("--non-masquerade-cidr", "10.0.0.0/8,everything"),
    ("--max-flows", "0"),
    ("--limit", "pods"),
    ("--limit", "pods=0"),
    ("--limit", "pods=many"),
    ("--limit", "pods=9,ponds=9"),
    ("--limit", "flows=5000"),
    ("--limit", "records_bytes=100k"),
    ("--tcp-idle-timeout", "90"),
    ("--log-level", "loud"),
    ("--metrics-bind-address", "127.0.0.1:99999"),
    ("--healthz-bind-address", "10256"),
    ("--state-dir", "/etc/passwd"),
    ("--node-name", " "),
]


def variable(flag):
    return "DATAPLANE_" + flag.removeprefix("--").replace("-", "_").upper()


@pytest.mark.parametrize(("flag", "value"), BAD_VALUES)
def test_a_bad_value_names_its_flag_wherever_it_comes_from(monkeypatch, flag, value):
    with pytest.raises(click.UsageError) as on_command_line:
        parse_options([flag, value])
    monkeypatch.setenv(variable(flag), value)
    with pytest.raises(click.UsageError) as in_environment:
        parse_options([])
    for failure in (on_command_line, in_environment):
        assert flag in failure.value.format_message() and "\n" not in failure.value.format_message()


def test_the_command_line_wins_over_the_environment(monkeypatch):
    for name, value in {"MTU": "1400", "UPLINK": "eth0, eth1", "SERVICES": "false", "VXLAN_ID": "7"}.items():
        monkeypatch.setenv(f"DATAPLANE_{name}", value)
    options = parse_options(["--mtu=1300"])
    assert (options.mtu, options.uplink, options.services, options.vxlan_id) == (
        1300,
        ("eth0", "eth1"),
        False,
        7,
    )


def test_the_agent_stops_with_one_line_and_has_changed_nothing(in_sandbox, tmp_path):
    (tmp_path / "broken").write_text("nonMasqueradeCIDRs: 5")
    with Lab(nodes=1, agents=False) as lab:
        (node,) = lab.nodes
        before = snapshot(node)
        for flag, arguments, environment in (
            ("--routing", [], {"DATAPLANE_ROUTING": "bgp"}),
            ("--uplink", ["--uplink=eth0", "--uplink=eth7"], {}),
            ("--masquerade-config", [f"--masquerade-config={tmp_path / 'broken'}"], {}),
            ("--metrics-bind-address", ["--metrics-bind-address=192.0.2.1:80"], {}),
            ("--mtu", ["--mtu=1200"], {}),
        ):
            said_before = node.agent_log()
            node.start_agent(*arguments, env=environment, wait=False)
            assert node.agent.wait(PATIENCE) == 2
            (line,) = node.agent_log().removeprefix(said_before).splitlines()
            assert line.startswith("dataplane-agent: ") and flag in line
        assert snapshot(node) == before
        assert not [*node.cni_bin_dir.iterdir(), *node.cni_conf_dir.iterdir()]
