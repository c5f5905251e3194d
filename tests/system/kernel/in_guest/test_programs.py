"""The verifier accepts every program."""

from control.dpctl.client import ask_agent
from control.lab.traffic import eventually
from dataplane.c_sources import joined_source, program_types
from tests.harness.vm.guest import VERIFIER_BUDGET
from tests.harness.vm.values import PATIENCE


def test_every_program_is_within_the_verifier_budget(lab):
    status = ask_agent(lab.nodes[0].state_dir, "status")
    assert (status["backend"], status["ready"]) == ("ebpf", True)
    steps = {name: program["verifiedInstructions"] for name, program in status["programs"].items()}
    print(f"Verifier steps: {steps}")
    assert steps.keys() >= program_types(joined_source("datapath.c")).keys()
    assert all(0 < count <= VERIFIER_BUDGET for count in steps.values()), steps


def test_a_previous_flow_table_is_migrated(lab):
    eventually(lambda: "migrated the flows" in lab.nodes[0].agent_log(), PATIENCE)
