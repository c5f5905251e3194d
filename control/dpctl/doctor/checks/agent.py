"""Checks that the agent answers, is ready and reports no problems."""

from collections.abc import Iterator

from control.dpctl.doctor.context import CheckContext
from control.dpctl.doctor.findings import Finding
from dataplane.node.encryption.sessions import PEER_FAULT_START
from dataplane.node.firewall.needs import is_about_the_firewall

_READ_THE_LOG = "The agent's log says more. It keeps trying, so mending the cause is enough."


def check_agent(context: CheckContext) -> Iterator[Finding]:
    if (snapshot := context.snapshot) is None:
        yield Finding(
            context.snapshot_error,
            "Read the agent's log, and start it. Until then traffic goes on, "
            "but no pod starts and no change of a Service or Node arrives.",
        )
        return
    for line in snapshot.problems:
        if not (is_about_the_firewall(line) or line.startswith(PEER_FAULT_START)):  # other checks name those
            yield Finding(line, _READ_THE_LOG)
    if not snapshot.ready and not snapshot.problems:
        yield Finding("the agent is not ready", "If it has just started, wait. Otherwise read its log.")
