"""Faults of the state folder. No checked packet may be lost to any of them."""

from signal import SIGKILL

from control.lab.traffic import eventually
from tests.harness.faults import state
from tests.harness.faults.cluster import PATIENCE
from tests.harness.faults.kills import start


def _spoil(node, chance):
    file = node.state_dir / "ipam.json"
    if chance.random() < 0.5:
        file.unlink()
    else:
        content = file.read_bytes()
        file.write_bytes(content[: chance.randrange(len(content))])


def _wait_for_assignments(storm, node):
    def are_back():
        try:
            return storm.fresh[node]["assignments"] <= state.assignments(node)
        except (FileNotFoundError, ValueError):
            return False

    eventually(are_back, PATIENCE)


def spoil_assignments(storm, site, chance):
    _spoil(site.node, chance)
    _wait_for_assignments(storm, site.node)


def spoil_assignments_while_agent_is_down(storm, site, chance):
    site.node.stop_agent(SIGKILL)
    _spoil(site.node, chance)
    start(site.node)
    _wait_for_assignments(storm, site.node)
