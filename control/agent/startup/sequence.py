"""The agent's first phases: from WAITING through OPENING to ADOPTED. The reconciler does the rest."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from pyroute2 import IPRoute

from control.agent.backend_choice import BackendChoice
from control.agent.cni.handler import CniHandler
from control.agent.cni.recovery import PodRecovery
from control.agent.health.ports import HealthPorts
from control.agent.lifecycle import Attempts, Freshness, Lifecycle, Phase
from control.agent.loop import Loop
from control.agent.maintenance import Maintenance
from control.agent.policy.enforcer import PolicyEnforcer
from control.agent.programmer import Programmer
from control.agent.reconciler import RETRY_SECONDS, Reconciler
from control.agent.startup.options import Options
from control.model.names import Names
from dataplane.cni.pods import Pods
from dataplane.state import Peer

_LONGEST_PAUSE_SECONDS = 120.0  # between attempts to open a backend, since compiling is costly


@dataclass(eq=False)
class StartupSequence:
    """Opens a backend, adopts the running pods, and starts the parts that need both."""

    options: Options
    loop: Loop
    iproute: IPRoute
    lifecycle: Lifecycle
    attempts: Attempts
    choice: BackendChoice
    names: Names
    programmer: Programmer
    pods: Pods
    recovery: PodRecovery
    policy: PolicyEnforcer
    cni: CniHandler
    health: HealthPorts
    reconciler: Reconciler
    maintenance: Maintenance
    _pause_seconds: float = field(default=RETRY_SECONDS, init=False)

    def start(self, await_compiler: Callable[[], None] | None) -> None:
        """Begin as soon as nothing is left to wait for. Meanwhile, the loop is free to read the cluster."""

        def begin_when_compiled(wait: Callable[[], None]) -> None:
            wait()
            self.loop.post(self._begin)

        if await_compiler:
            threading.Thread(target=begin_when_compiled, args=(await_compiler,), daemon=True).start()
        elif not self.options.rules_out_ipv6:
            self.loop.post(self._begin)

    def note_own_node(self, own: Peer) -> None:
        """Under an --mtu that is too small for IPv6, begin once the Node has shown that it has none."""
        if self.options.rules_out_ipv6 and self.lifecycle.phase is Phase.WAITING and own.pod_cidrs:
            self._begin()

    def _begin(self) -> None:
        self.lifecycle.enter(Phase.OPENING)
        self.reconciler.watch_node(self.iproute)
        self._open_backend()
        self.health.start()

    def _open_backend(self) -> None:
        with self.attempts.to("update the datapath"):
            self.choice.open()
        if self.choice.backend is None:
            self.loop.after(self._pause_seconds, self._open_backend)
            self._pause_seconds = min(2 * self._pause_seconds, _LONGEST_PAUSE_SECONDS)
            return
        self._adopt_pods()
        self.cni.start()
        self.loop.post(self.maintenance.run)
        if self.options.masquerade_config:
            self.reconciler.follow_masquerade_config()
        if self.lifecycle.network_objects is not Freshness.UNREAD:
            self.loop.post(self.reconciler.reconcile)

    def _adopt_pods(self) -> None:
        self.programmer.inform_new_backend(self.pods.attachments())
        self.pods.adopt()
        self.programmer.observe_flows()
        self.recovery.identify()
        self.names.forget_restored_pods()
        self.programmer.save_local_pods()
        self.lifecycle.enter(Phase.ADOPTED)
        self.policy.update()
