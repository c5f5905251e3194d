"""Answering the container runtime's CNI calls, and telling the runtime that it may make them."""

import logging
import time
from collections.abc import Callable, Collection
from functools import partial

from control.agent.backend_choice import BackendChoice
from control.agent.lifecycle import Lifecycle, Phase
from control.agent.loop import Loop, Priority
from control.agent.metrics.events import EventMetrics
from control.agent.policy.enforcer import PolicyEnforcer
from control.agent.startup.options import Options
from dataplane.addresses import Network
from dataplane.cni.install import install_plugin, write_conflist
from dataplane.cni.pods import Pods
from dataplane.cni.protocol import CniReply, CniRequest, Command, ErrorCode
from dataplane.cni.server import CniServer

log = logging.getLogger(__name__)

# The kubelet's watch and ours hear of a new pod at about the same time, so an ADD waits briefly for its Pod.
_POD_OBJECT_SECONDS = 0.5
_POD_OBJECT_POLL_SECONDS = 0.01


class CniHandler:
    """Moves each call onto the loop, holds an ADD back until its policy is known, and gives it to `Pods`."""

    def __init__(
        self,
        options: Options,
        loop: Loop,
        lifecycle: Lifecycle,
        choice: BackendChoice,
        pods: Pods,
        policy: PolicyEnforcer,
        events: EventMetrics,
        announce_serving: Callable[[], None],
    ) -> None:
        self._options, self._loop, self._lifecycle, self._choice = options, loop, lifecycle, choice
        self._pods, self._policy, self._events = pods, policy, events
        self._announce_serving = announce_serving
        self._server = CniServer(options.state_dir, options.limits, self._serve)
        self._pod_cidrs: Collection[Network] = ()

    def start(self) -> None:
        """Install the plugin and listen for it. A DEL works from now on."""
        install_plugin(self._options.cni_bin_dir)
        self._server.start()

    def stop(self) -> None:
        self._server.stop()

    def offer(self, pod_cidrs: Collection[Network]) -> None:
        """Write the CNI configuration, which turns the Node ready, unless the Node has no pod CIDR."""
        self._pod_cidrs = pod_cidrs
        self._write_files()
        if pod_cidrs and self._lifecycle.phase < Phase.SERVING:
            cidrs = ", ".join(map(str, pod_cidrs))
            log.info("serving pods from %s with the %s backend", cidrs, self._choice.name)
            self._announce_serving()
            self._lifecycle.enter(Phase.SERVING)

    def restore_files(self) -> None:
        """Put the plugin and the configuration back, if someone has removed or changed them."""
        if self._lifecycle.phase is Phase.SERVING:
            self._write_files()

    def _write_files(self) -> None:
        if self._pod_cidrs:
            install_plugin(self._options.cni_bin_dir)
            write_conflist(self._options.cni_conf_dir, self._options.state_dir)

    def _serve(self, request: CniRequest) -> CniReply:
        """Answer one call. This runs on the call's own thread, so its waiting does not hold up the loop."""
        answer = partial(self._answer, request, time.monotonic() + _POD_OBJECT_SECONDS)
        while (reply := self._loop.call(answer, Priority.CNI)) is None:
            time.sleep(_POD_OBJECT_POLL_SECONDS)
        self._events.count_cni(request.command, failed=reply.error is not None)
        return reply

    def _answer(self, request: CniRequest, wait_until: float) -> CniReply | None:
        """The reply, or None while an ADD should go on waiting for its Pod object."""
        if request.command is Command.ADD:
            if not self._lifecycle.is_synced:
                message = "the agent has not read the cluster's policies yet; try again later"
                return CniReply.failure(ErrorCode.TRY_AGAIN_LATER, message)
            if time.monotonic() < wait_until and self._policy.lacks_objects_for(request):
                return None
        return self._pods.handle(request)
