"""Following the cluster: the source's changes go into the model, and the model's into the programmer."""

import gc
import threading
from dataclasses import dataclass, field
from functools import partial

from control.agent.allocator import return_free_memory
from control.agent.backend_choice import BackendChoice
from control.agent.cni.recovery import PodRecovery
from control.agent.health.progress import Progress
from control.agent.lifecycle import Freshness, Lifecycle, Phase
from control.agent.loop import Loop
from control.agent.metrics.events import EventMetrics
from control.agent.outage.api_access import ApiAccess
from control.agent.policy.enforcer import PolicyEnforcer
from control.agent.programmer import Programmer
from control.agent.reconciler import Reconciler
from control.agent.startup.sequence import StartupSequence
from control.model.cluster import Cluster, Delta
from control.model.objects import Changes, Object, ObjectKey

_API_CHECK_SECONDS = 2.0
_TRIM_DELAY_SECONDS = 0.5  # by when the source's threads have let go of their lists
# Fewer than during the start, or megabytes of garbage wait for each collection.
_OBJECTS_BETWEEN_COLLECTIONS = 2000


@dataclass(eq=False)
class ChangeFollower:
    """Takes changes of objects from the source's threads, and applies them on the loop."""

    loop: Loop
    lifecycle: Lifecycle
    choice: BackendChoice
    cluster: Cluster
    programmer: Programmer
    policy: PolicyEnforcer
    recovery: PodRecovery
    api: ApiAccess
    reconciler: Reconciler
    startup: StartupSequence
    progress: Progress
    events: EventMetrics
    _lock: threading.Lock = field(default_factory=threading.Lock, init=False)
    _pending: dict[ObjectKey, Object | None] | None = field(default=None, init=False)
    _pending_freshness: Freshness = field(default=Freshness.UNREAD, init=False)

    def start(self) -> None:
        self.loop.post(self._keep_api_reachable)

    def deliver(self, changes: Changes, freshness: Freshness) -> None:
        """Queue changes, from any thread. Those that arrive while the loop is busy are applied as one."""
        with self._lock:
            if self._pending is None:
                self._pending = {}
                self.loop.post(self.progress.awaiting(self._apply_pending))
            self._pending.update(changes)
            self._pending_freshness = max(self._pending_freshness, freshness)
        if times := self.events.trigger_times(changes):  # the loop comes to this after the changes
            self.loop.post(partial(self.events.count_programmed, times))

    def note_complete(self, freshness: Freshness) -> None:
        """Note, from any thread, that the objects of policy have all been delivered too."""
        self.loop.post(partial(self._finish_first_sync, freshness))

    def _apply_pending(self) -> None:
        with self._lock:
            changes, self._pending = self._pending or {}, None
            freshness = self._pending_freshness
        self._follow_api()
        self.programmer.apply(self.cluster.apply(changes))
        self.programmer.save_local_pods()
        self.policy.apply(changes)
        self.recovery.apply(changes)
        self.api.remember()
        self.lifecycle.note_network_objects(freshness)
        if own := self.reconciler.take_own_node():
            self.startup.note_own_node(own)
            self.reconciler.reconcile()
        else:
            self.reconciler.retry_if_incomplete()

    def _finish_first_sync(self, freshness: Freshness) -> None:
        self.lifecycle.note_policy_objects(freshness)
        self.policy.update()
        self.reconciler.reconcile()
        gc.freeze()  # or full collections walk the whole cluster, and hold a change up for as long
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        self.loop.after(_TRIM_DELAY_SECONDS, return_free_memory)

    def _keep_api_reachable(self) -> None:
        self.loop.after(_API_CHECK_SECONDS, self._keep_api_reachable)
        self._follow_api()
        if self.lifecycle.phase < Phase.ACTIVE:
            self.api.unblock(self.choice.backend)
        self.reconciler.retry_if_incomplete()

    def _follow_api(self) -> None:
        if (delta := self.api.follow()) != Delta():
            self.programmer.apply(delta)
