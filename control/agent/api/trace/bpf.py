"""A packet's path across this node, as the loaded eBPF programs and the kernel's routes give it."""

from control.agent.api.trace.steps import Departure, Outcome, Packet, StepLog
from control.agent.api.trace.topology import NodeTopology
from control.trace_legs import ArrivesFrom
from dataplane.ebpf.hooks.links import LOOPBACK
from dataplane.kernel.links import link_name
from dataplane.kernel.rtnl_read import FoundRoute, NoRoute
from dataplane.tracing import HookName, KernelTracer, TraceRequest


class BpfTrace:
    """Traces one packet by asking the programs at each hook that it would pass."""

    def __init__(
        self, tracer: KernelTracer, topology: NodeTopology, step_log: StepLog, packet: Packet
    ) -> None:
        self._tracer, self._topology, self._step_log, self._packet = tracer, topology, step_log, packet
        self._from_socket = False

    def trace_on_node(self, origin: ArrivesFrom) -> Departure | Outcome:
        arrival = self._topology.arrival_link(self._packet.source.address, origin)
        self._from_socket = origin is ArrivesFrom.NODE
        if origin is ArrivesFrom.NODE:
            return self._through_stack(arrival)
        hook: HookName = "from_pod" if origin is ArrivesFrom.POD else "from_uplink"
        return self._ask(hook, arrival) or self._through_stack(arrival)

    def _through_stack(self, arrival: int) -> Departure | Outcome:
        route = self._topology.route(self._packet, arrival)
        if isinstance(route, NoRoute):
            return self._step_log.no_route(answered=route.is_answered)
        if route.is_local:
            taken = None if arrival else self._ask("to_loopback", LOOPBACK.ifindex)
            return taken or self._step_log.deliver(self._packet)
        pod = self._topology.local_pod(self._packet.destination.address)
        if pod and pod.ifindex == route.ifindex:
            return self._ask("to_pod", pod.ifindex) or self._deliver_by(pod.ifindex)
        is_hooked = any(link.ifindex == route.ifindex for link in self._topology.local.links)
        return (self._ask("to_uplink", route.ifindex) if is_hooked else None) or self._leave_by(route)

    def _ask(self, hook: HookName, ifindex: int) -> Departure | Outcome | None:
        """Ask at one hook, and log the steps. Returns None if the program lets the packet go on as it was."""
        step_log = self._step_log
        pattern = self._topology.traced_pattern(self._packet.source.address)
        request = TraceRequest(
            hook, ifindex, *self._packet, self._from_socket, step_log.fixed_backend, pattern
        )
        plan = self._tracer.plan(request)
        step_log.hook = hook
        self._log_service(plan.to_service)
        if plan.to_service and (not plan.reason or plan.destination != request.destination):
            step_log.backend(plan.destination, [] if request.backend else self._tracer.candidates(request))
        for direction, (rule, denies, is_audited) in plan.policy_verdicts.items():
            if rule or denies:
                known = self._topology.rule_named(rule)
                step_log.policy(direction, known, denies=denies, audits=is_audited)
        if plan.reason:
            return step_log.stop(plan.reason, answered=plan.verdict == "refuse")
        if plan.verdict == "ignore":
            return None
        if plan.source.address != self._packet.source.address:
            step_log.masquerade(plan.source.address)
        self._packet = self._packet._replace(source=plan.source, destination=plan.destination)
        if plan.hop == "pod":
            return self._deliver_by(plan.server_pod)
        if plan.hop == "network":
            route = self._topology.route(self._packet, 0 if hook.startswith("to_") else ifindex)
            return (
                self._leave_by(route)
                if isinstance(route, FoundRoute)
                else self._step_log.no_route(answered=False)
            )
        return self._through_stack(ifindex) if plan.hop == "reinject" else None

    def _log_service(self, matched: bool) -> None:
        """Log whether the maps have a Service for the packet. The model supplies only the name."""
        key = self._packet.frontend
        known = self._topology.service_at(self._topology.name, key)
        name, kind = (known[0], known[1].kind.value) if known else (None, None)
        if matched:
            self._step_log.service(key, name, kind)
        elif known or self._step_log.is_at_start:
            self._step_log.no_service(key, expected=name)

    def _deliver_by(self, ifindex: int) -> Outcome:
        self._step_log.route(link_name(ifindex) or str(ifindex), None)
        return self._step_log.deliver(self._packet)

    def _leave_by(self, route: FoundRoute) -> Departure:
        self._step_log.route(link_name(route.ifindex) or str(route.ifindex), route.via)
        return Departure(self._packet, self._topology.way_by(route.ifindex))
