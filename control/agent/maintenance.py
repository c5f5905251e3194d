"""The cheap work that the loop does every two seconds, once a backend is open."""

import logging
import os
from dataclasses import dataclass, field
from pathlib import Path

from control.agent.backend_choice import BackendChoice
from control.agent.cni.handler import CniHandler
from control.agent.cni.recovery import PodRecovery
from control.agent.dns import Dns
from control.agent.flows.dispatch import Flows
from control.agent.lifecycle import Attempts
from control.agent.loop import Loop
from control.agent.outage.last_known import LastKnown
from control.agent.policy.enforcer import PolicyEnforcer
from control.agent.reconciler import Reconciler
from control.agent.startup.options import Options
from control.defaults import LOCK_FILE, QUERY_SOCKET
from dataplane import overflows
from dataplane.cni.pods import Pods
from dataplane.cni.server import SOCKET_NAME
from dataplane.kernel import sysctl
from dataplane.node.firewall.check import FirewallCheck
from dataplane.problems import Problems

log = logging.getLogger(__name__)

_PERIOD_SECONDS = 2.0


@dataclass(eq=False)
class Maintenance:
    """Lets each part expire and retry what is due, and notices what changes without a kernel event."""

    options: Options
    loop: Loop
    attempts: Attempts
    choice: BackendChoice
    reconciler: Reconciler
    pods: Pods
    recovery: PodRecovery
    cni: CniHandler
    policy: PolicyEnforcer
    dns: Dns
    flows: Flows
    firewall: FirewallCheck
    last_known: LastKnown
    problems: Problems
    has_lost_state_dir: bool = field(default=False, init=False)
    """Whether it has stopped the loop because someone emptied the state folder."""

    def run(self) -> None:
        self.loop.after(_PERIOD_SECONDS, self.run)
        # One attempt for each job, so that one which keeps failing holds up no other.
        with self.attempts.to("maintain the pods"):
            self.pods.maintain()
            self.reconciler.follow_gso_limits()
        self.problems.set("--pod-link", *filter(None, [self.pods.link_fault]))
        with self.attempts.to("recover pods"):
            self.recovery.maintain()
        with self.attempts.to("maintain the datapath"):
            self.choice.require_backend().maintain()
        with self.attempts.to("maintain network policy"):
            if denials := self.policy.maintain():
                self.flows.deliver(denials)
        with self.attempts.to("maintain the DNS cache"):
            self.dns.maintain()
        self.reconciler.ensure_forwarding()
        self.firewall.run()
        self.problems.set("overflows", *overflows.recent_messages())
        with self.attempts.to("keep the CNI files in place"):
            self.cni.restore_files()
        sysctl.ensure_overrides_saved()
        if not _has_lock_and_sockets(self.options.state_dir):
            log.warning("starting afresh, as someone has emptied %s", self.options.state_dir)
            self.last_known.save_anew()
            self.has_lost_state_dir = True
            self.loop.stop()


def _has_lock_and_sockets(folder: Path) -> bool:
    """Whether these files still exist. Without them an agent is out of reach, and keeps no second one out."""
    return all(os.path.lexists(folder / name) for name in (LOCK_FILE, QUERY_SOCKET, SOCKET_NAME))
