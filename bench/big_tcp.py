"""What streams gain when the operator raises the uplinks' GSO limits. kube-proxy would gain as much."""

import socket
from contextlib import ExitStack

from bench.contenders import AGENT
from bench.load import Workload, open_session
from bench.methods import measure
from bench.paths import PATHS, EndpointsByFamily, service_to
from bench.report import Result, scores_of
from bench.suite import Selection
from bench.verify import verify
from dataplane.kernel.rtnl_read import GsoLimits
from tests.harness.big_tcp import big_uplink, set_limits

_BASELINE, _RAISED = "64 KiB", "192 KiB"
_LIMITS = GsoLimits(192 << 10, 192 << 10)
_WORKLOAD = Workload("long-stream", socket.SOCK_STREAM)
# One thread writes a whole block before it reads any, so the sockets must hold it from the start.
_BUFFERS = {f"ipv4/tcp_{way}mem": "4096 4194304 6291456" for way in "rw"}


def run_suite(plan: Selection) -> list[Result]:
    results = []
    with ExitStack() as stack:
        routes = {name: _lay(stack, is_raised=name == _RAISED) for name in (_BASELINE, _RAISED)}
        for method in plan.methods:
            for family in plan.families:
                with ExitStack() as open_sessions:
                    sessions = {
                        name: open_sessions.enter_context(open_session(_WORKLOAD, by_family[family]))
                        for name, by_family in routes.items()
                    }
                    scores = scores_of(measure(method, sessions, plan.rounds), _BASELINE)
                results.append(Result("big-tcp", method.name, method.unit, _WORKLOAD.name, family, scores))
    return results


def _lay(stack: ExitStack, *, is_raised: bool) -> EndpointsByFamily:
    lab = stack.enter_context(AGENT.cluster())
    routes = service_to(1, lab)
    for route in routes.values():
        verify(PATHS[0], AGENT, lab, route)
    for pod in lab.pods:
        pod.set_sysctls(_BUFFERS)
        if is_raised:
            set_limits(lab.topology.switch, _LIMITS, pod.node.name)  # it stands in for NICs that segment
            stack.enter_context(big_uplink(pod.node, [pod], limits=_LIMITS))
    return routes
