"""The agent is down, killed or restarted."""

import pytest

from dataplane.cni.protocol import CniRequest, Command, NetworkConfig
from dataplane.errors import DataplaneError
from tests.harness.cni import crashing_agent
from tests.harness.cni.node import V4, V6, PluginOutput, kill_agent_during_add

pytestmark = pytest.mark.long


def test_restart_adopts_pods_and_releases_those_that_went(node):
    node.start_agent(V4, V6)
    kept, deleted, vanished = node.add_pod(), node.add_pod(), node.add_pod()
    port = node.call(node.pods.attachments)[0].link
    node.stop_agent()
    assert node.cni("DEL", deleted).code == node.cni("DEL", deleted).code == 0
    node.lose(vanished)
    assert all(map(node.reaches, kept.addresses))

    node.start_agent()
    assert (node.recorded(), node.links(), node.backend.ports) == (
        [kept.name],
        {port.name},
        {port.ifindex: port},
    )
    assert list((node.state_dir / "deleted").iterdir()) == []
    node.restart_agent(V4, V6)
    assert node.backend.ports == {port.ifindex: port}
    assert node.add_pod().addresses == ["10.244.1.5", "fd00:10:244:1::5"]


def test_note_does_not_undo_a_later_add(node):
    node.start_agent(V4)
    pod = node.add_pod()
    node.server.stop()
    assert node.cni("DEL", pod).code == 0
    (node.state_dir / "deleted" / "garbage").write_text("not a request")
    node.server.start()
    assert node.cni("ADD", pod).addresses == ["10.244.1.3"]
    node.call(node.pods.maintain)
    assert node.reaches("10.244.1.3")
    assert list((node.state_dir / "deleted").iterdir()) == []


@pytest.mark.parametrize("step", [step for step in crashing_agent.STEPS if step != "complete"])
def test_kill_during_add_leaks_nothing(node, step):
    pod = node.new_pod()
    with kill_agent_during_add(node, pod, step) as shim:
        shim.kill()
    node.start_agent(V4, V6)
    assert node.links() == pod.links() == set()
    assert [usage.used for usage in node.call(node.pods.address_usage).values()] == [0, 0]
    assert all(map(node.reaches, node.cni("ADD", pod).addresses))


@pytest.mark.parametrize("step", ["host end", "complete"])
def test_add_outlives_a_killed_agent(node, step):
    pod = node.new_pod()
    shim = kill_agent_during_add(node, pod, step)
    node.start_agent(V4, V6)
    assert all(map(node.reaches, PluginOutput(shim).addresses))
    assert (node.recorded(), len(node.links()), len(node.backend.ports)) == ([pod.name], 1, 1)


def test_unusable_state_stops_adoption_and_is_left_alone(node):
    node.state_dir.mkdir()
    file = node.state_dir / "ipam.json"
    file.write_text('{"version": 2}')
    with pytest.raises(DataplaneError, match="version 2"):
        node.start_agent()
    node.configure(V4)
    request = CniRequest(
        Command.ADD, NetworkConfig("1.1.0", "dataplane"), "a", "eth0", str(node.new_pod().path)
    )
    assert node.call(node.pods.handle, request).error == 11
    assert file.read_text() == '{"version": 2}'
