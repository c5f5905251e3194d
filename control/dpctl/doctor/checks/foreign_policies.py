"""Checks for Cilium's, Calico's and Antrea's own kinds of policy, which the agent does not enforce."""

from collections.abc import Iterator

import msgspec

from control.dpctl.client import ask_agent
from control.dpctl.doctor.context import CheckContext
from control.dpctl.doctor.findings import Finding
from control.snapshot import ForeignPolicies


def check_foreign_policies(context: CheckContext) -> Iterator[Finding]:
    node = context.agent.node
    for found in msgspec.convert(
        ask_agent(context.state_dir, "facts", foreign_policies=True), list[ForeignPolicies]
    ):
        kind = f"{found.network}'s {found.kind}"
        if found.refusal:
            yield Finding(
                f"the agent may not look for objects of {kind}: {found.refusal}",
                "Give it the ClusterRole of this release's chart or manifest.",
            )
        else:
            more = f" and {found.more} more" if found.more else ""
            yield Finding(
                f"{kind} is not enforced for the agent's pods on {node}: {', '.join(found.names)}{more}",
                "Write what they mean as NetworkPolicy or ClusterNetworkPolicy. "
                f"Delete them once no node runs {found.network}.",
            )
