"""ip-masq-agent's file. No kernel."""

import os
from ipaddress import ip_network

import pytest

from control.agent.masquerade.cidrs import NonMasqueradeCidrs
from control.agent.startup.flag_types import FlagError
from control.agent.startup.options import parse_options

LINK_LOCAL = "169.254.0.0/16 fe80::/10"
DEFAULTS = f"10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 {LINK_LOCAL}"


def networks(text):
    return set(map(ip_network, text.split()))


@pytest.fixture
def file(tmp_path):
    return tmp_path / "ip-masq-agent"


def exemptions(path, problems, *flags):
    return NonMasqueradeCidrs(parse_options([f"--masquerade-config={path}", *flags]), problems)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"", DEFAULTS),
        (b"---\n# nothing yet\n", DEFAULTS),
        (b"resyncInterval: 1m30s\nmasqLinkLocal:\n", DEFAULTS),
        (b"nonMasqueradeCIDRs:\n  - 10.1.0.0/16\n  - fd00::/8\n", f"10.1.0.0/16 fd00::/8 {LINK_LOCAL}"),
        (b"nonMasqueradeCIDRs:\n", LINK_LOCAL),
        (b"nonMasqueradeCIDRs: []\nmasqLinkLocal: yes\n", "fe80::/10"),
        (b"\xef\xbb\xbfnonmasqueradecidrs: [0.0.0.0/0]\r\nMasqLinkLocal: True\r\n", "0.0.0.0/0 fe80::/10"),
        (b'{\n\t"nonMasqueradeCIDRs": null,\n\t"masqLinkLocalIPv6": true\n}', "169.254.0.0/16"),
    ],
)
def test_it_is_read_with_ip_masq_agents_defaults(file, problems, content, expected):
    file.write_bytes(content)
    assert exemptions(file, problems).networks == networks(expected)
    assert problems.lines() == []


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("nonMasqueradeCIDRs: [10.0.0.0/8\n", "line 2"),
        ("nonMasqueradeCIDRs: 10.0.0.0/8", "is not a list"),
        ("nonMasqueradeCIDRs: [10.0.0.1/8]", "host bits"),
        ("nonMasqueradeCIDRs: [10.0.0.1]", "no prefix length"),
        ("nonMasqueradeCIDRs: [10.0.0.0/8, 11.0.0.0/8]\ncidrLimit: 1", "cidrLimit is 1"),
        (f"nonMasqueradeCIDRs: {[f'10.{n}.0.0/16' for n in range(65)]}", "cidrLimit is 64"),
        ("cidrLimit: many", "cidrLimit: 'many'"),
        ("masqLinkLocal: perhaps", "masqLinkLocal: 'perhaps'"),
        ("resyncInterval: 60", "resyncInterval: '60'"),
        pytest.param(f"resyncInterval: {'11s' * 40}x", "is not a duration", id="many-units"),
        pytest.param(f"resyncInterval: {'1' * 500_000}", "is not a duration", id="many-digits"),
        pytest.param(f"a: &a {'x' * 500_000}\ncidrLimit: [{'*a,' * 100_000}]", "expand to", id="aliases"),
        ("- 10.0.0.0/8", "not one mapping"),
        ("kind: ConfigMap\ndata: {}", "mount the ConfigMap"),
    ],
)
def test_a_broken_file_stops_a_start_but_not_a_running_agent(file, problems, content, cause):
    file.write_text("nonMasqueradeCIDRs: [10.1.0.0/16]")
    running = exemptions(file, problems)
    file.write_text(content)
    with pytest.raises(FlagError, match=f"--masquerade-config {file}: .*{cause}"):
        exemptions(file, problems)
    assert not running.follow() and not running.follow()
    assert running.networks == networks(f"10.1.0.0/16 {LINK_LOCAL}")
    assert str(file) in problems.lines()[0] and cause in problems.lines()[0]


def test_a_missing_file_means_the_defaults_and_flags_add_to_them(file, problems):
    found = exemptions(file, problems, "--non-masquerade-cidr=8.8.8.0/24", "--masquerade=ipv4")
    assert found.networks == networks(f"{DEFAULTS} 8.8.8.0/24 ::/0")


def test_a_mistyped_key_is_named(file, problems):
    file.write_text("nonMasqueradeCIDR: [8.8.8.0/24]")
    assert exemptions(file, problems).networks == networks(DEFAULTS)
    assert "'nonMasqueradeCIDR' is ignored" in problems.lines()[0]


def test_a_file_caught_while_it_is_rewritten_changes_nothing(file, problems):
    file.write_text("nonMasqueradeCIDRs: []")
    running = exemptions(file, problems)
    for content in ("", "nonMasqueradeCIDRs: []", "nonMasqueradeCIDRs: []"):
        file.write_text(content)
        assert not running.follow()


def test_a_pipe_is_refused_and_not_waited_for(file, problems):
    os.mkfifo(file)
    with pytest.raises(FlagError, match="not a regular file"):
        exemptions(file, problems)


@pytest.mark.parametrize("name", ["ip-masq-agent", "config"])
def test_a_mounted_config_map_is_followed(tmp_path, problems, name):
    def publish(number):
        """As the kubelet does."""
        (tmp_path / f"..{number}").mkdir()
        (tmp_path / f"..{number}" / name).write_text(f"nonMasqueradeCIDRs: [10.{number}.0.0/16]")
        (tmp_path / "..next").symlink_to(f"..{number}")
        (tmp_path / "..next").replace(tmp_path / "..data")

    publish(1)
    (tmp_path / name).symlink_to(f"..data/{name}")
    for given in (running := [exemptions(path, problems) for path in (tmp_path, tmp_path / name)]):
        assert given.networks == networks(f"10.1.0.0/16 {LINK_LOCAL}")
    publish(2)
    for given in running:
        assert [given.follow() for _ in range(3)] == [False, True, False]
        assert given.networks == networks(f"10.2.0.0/16 {LINK_LOCAL}")
