"""Lists the checks, and runs them."""

import subprocess
from collections.abc import Callable, Iterable
from typing import Any

from pyroute2 import NetlinkError

from control.dpctl.doctor.checks import (
    agent,
    capacity,
    cni,
    drift,
    encryption,
    firewall,
    foreign_policies,
    kernel,
    other_networks,
    overlaps,
    peers,
    routes,
)
from control.dpctl.doctor.context import CannotCheckError, CheckContext
from control.dpctl.doctor.findings import Finding
from dataplane.errors import DataplaneError

FAILURES = (DataplaneError, OSError, NetlinkError, subprocess.SubprocessError)

# Every check, in the order in which they run. Users' scripts rely on the names.
CHECKS: dict[str, Callable[[CheckContext], Iterable[Finding]]] = {
    "agent": agent.check_agent,
    "kernel": kernel.check_kernel,
    "state": drift.check_state,
    "pods": drift.check_pods,
    "maps": capacity.check_maps,
    "addresses": capacity.check_addresses,
    "overlaps": overlaps.check_overlaps,
    "cni-config": cni.check_cni_config,
    "kube-proxy": other_networks.check_kube_proxy,
    "previous-cni": other_networks.check_previous_cni,
    "foreign-policies": foreign_policies.check_foreign_policies,
    "hidden-routes": routes.check_hidden_routes,
    "forward-drop": firewall.check_forward_drop,
    "input-drop": firewall.check_input_drop,
    "peers": peers.check_peers,
    "encryption": encryption.check_encryption,
}


def run_checks(context: CheckContext, checks: Iterable[str] = CHECKS) -> dict[str, Any]:
    """Run the named checks, and return the report that `dpctl doctor -o json` prints."""
    findings, passed, skipped = [], [], []
    for name in checks:
        try:
            found = _run(name, context)
        except CannotCheckError as reason:
            skipped.append({"check": name, "reason": str(reason)})
            continue
        findings += [{"check": name, **finding._asdict()} for finding in found]
        if not found:
            passed.append(name)
    return {
        "node": context.snapshot.node if context.snapshot else None,
        "findings": findings,
        "passed": passed,
        "skipped": skipped,
        "notes": context.notes,
    }


def _run(name: str, context: CheckContext) -> list[Finding]:
    """Run one check. If it breaks off, that is a finding, so that exit code 0 means that all was checked."""
    found: list[Finding] = []
    try:
        found.extend(CHECKS[name](context))
    except FAILURES as error:
        remedy = "Run it again, with the agent's privileges and folders, as in the agent's pod."
        found.append(Finding(f"the check could not finish: {error}", remedy))
    return found
