import json
from ipaddress import ip_network

import pytest

from dataplane.addresses import gateway_of
from dataplane.cni.ipam import Assignments, Attachment, capacity
from dataplane.cni.protocol import AttachmentKey, CniError
from dataplane.errors import DataplaneError
from dataplane.limits import Limits
from dataplane.node.veth import Lease, Netns, Veth


def restarted(folder, **limits):
    assignments = Assignments(folder, Limits(**limits))
    assignments.load()
    return assignments


def take(folder, cidr):
    """Assign an address to a container that is named after it. Each call is a new agent."""
    assignments, network = restarted(folder), ip_network(cidr)
    address = str(assignments.choose(network, lambda address: False))
    leases = (Lease(address, str(gateway_of(network))),)
    veth = Veth("dpv0", "eth0", Netns("/run/netns/pod", 1), "", "", 1500, leases)
    assignments.put(Attachment("dataplane", address, "", "", veth))
    return address


def free(folder, address, **limits):
    restarted(folder, **limits).remove(AttachmentKey(address, "eth0"))


@pytest.mark.parametrize(
    ("cidr", "expected"),
    [
        ("10.0.0.8/29", [f"10.0.0.{host}" for host in range(10, 15)]),
        ("fd00::/126", ["fd00::2", "fd00::3"]),
        ("10.0.0.0/31", []),
        ("fd00::/128", []),
    ],
)
def test_every_address_but_the_reserved_ones_is_given_once(tmp_path, cidr, expected):
    assert capacity(ip_network(cidr)) == len(expected)
    assert [take(tmp_path, cidr) for _ in expected] == expected
    with pytest.raises(CniError, match=f"{cidr} is full"):
        take(tmp_path, cidr)


def test_freed_addresses_come_last_and_in_the_order_of_their_release(tmp_path):
    cidr = "10.0.0.0/29"
    for _ in range(4):
        take(tmp_path, cidr)
    for host in (4, 2, 5):
        free(tmp_path, f"10.0.0.{host}")
    assert take(tmp_path, cidr) == "10.0.0.6"
    free(tmp_path, "10.0.0.3")
    assert [take(tmp_path, cidr) for _ in range(4)] == [f"10.0.0.{host}" for host in (4, 2, 5, 3)]


@pytest.mark.parametrize(("cidr", "distinct"), [("fd00::/64", 30), ("10.0.0.0/28", 13)])
def test_churn_keeps_the_state_bounded_and_still_reuses_last(tmp_path, cidr, distinct):
    given = []
    for _ in range(30):
        given.append(take(tmp_path, cidr))
        free(tmp_path, given[-1], freed_addresses=4)
    assert len(set(given[:distinct])) == distinct
    assert given[distinct:] == given[: 30 - distinct]
    state = json.loads((tmp_path / "ipam.json").read_text())
    assert state["ipv4"]["freed"] + state["ipv6"]["freed"] == given[-4:]


def test_addresses_freed_in_an_earlier_cidr_are_not_given(tmp_path):
    free(tmp_path, take(tmp_path, "10.0.0.0/30"))
    assert take(tmp_path, "10.0.1.0/30") == "10.0.1.2"
    with pytest.raises(CniError, match="is full"):
        take(tmp_path, "10.0.1.0/30")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:-9], "truncated"),
        (lambda text: "", "truncated"),
        (lambda text: text.replace('"version":1', '"version":2'), "version 2"),
        (lambda text: text.replace('"address":"10.0.0.2"', '"address":"ten"'), "'ten' is not an IP address"),
        (lambda text: text.replace('"last":"10.0.0.2"', '"last":"ten"'), "'ten' is not an IP address"),
        (lambda text: text.replace("dpv0", "eth0"), "veth.name"),
    ],
)
def test_unusable_file_is_named_with_its_cause(tmp_path, damage, cause):
    take(tmp_path, "10.0.0.0/24")
    file = tmp_path / "ipam.json"
    file.write_text(damaged := damage(file.read_text()))
    with pytest.raises(DataplaneError, match=f"{file}.*{cause}"):
        restarted(tmp_path)
    assert file.read_text() == damaged


def test_change_that_cannot_be_written_is_made_and_written_later(tmp_path):
    key = AttachmentKey(take(tmp_path, "10.0.0.0/24"), "eth0")
    assignments = restarted(tmp_path)
    (tmp_path / ".ipam.json.draft").mkdir()
    assignments.remove(key)
    assert "cannot write" in assignments.fault
    assert key not in assignments.attachments and key in restarted(tmp_path).attachments
    (tmp_path / ".ipam.json.draft").rmdir()
    assignments.keep_file()
    assert (assignments.fault, restarted(tmp_path).attachments) == (None, {})
