"""Asking the loaded programs what they would do with a new connection. It leaves no state behind."""

import struct
import threading
from typing import Any

from dataplane.domain_names import pattern_id
from dataplane.ebpf import syscall
from dataplane.ebpf.backend_sets import entries_of
from dataplane.ebpf.load.loader import Datapath
from dataplane.errors import DataplaneError
from dataplane.layout import ENUMS, TYPES
from dataplane.state import Endpoint, FrontendKey
from dataplane.tracing import Plan, PolicyVerdict, TraceRequest

_REQUEST = TYPES["struct trace_request"]
_PLANNED = 2  # TC_ACT_SHOT, which bpf/trace.c returns once it has written the plan


class BpfTracer:
    """The `KernelTracer` of the eBPF backend."""

    def __init__(self, datapath: Datapath) -> None:
        self._datapath = datapath
        self._compiling = threading.Lock()

    def prepare(self) -> None:
        with self._compiling:
            if "trace" not in self._datapath.programs:
                self._datapath.load_unpinned("trace.c")

    def plan(self, request: TraceRequest) -> Plan:
        self.prepare()
        return plan_flow(self._datapath, request)

    def candidates(self, request: TraceRequest) -> list[Endpoint]:
        return read_candidates(self._datapath, request)


def plan_flow(datapath: Datapath, question: TraceRequest) -> Plan:
    """Runs bpf/trace.c on one request. Only one thread may do so at a time."""
    source, destination = question.source, question.destination
    asked = {
        "source": source.address,
        "source_port": source.port,
        "destination": destination.address,
        "destination_port": destination.port,
        "protocol": question.protocol,
        "ipv6": source.address.version == 6,
    }
    fields: dict[str, Any] = {"tuple": asked, "hook": question.hook, "from_socket": question.from_socket}
    if question.backend:
        fields |= {"backend": question.backend.address, "backend_port": question.backend.port}
    if question.pattern:
        fields["pattern"] = pattern_id(question.pattern)
    request = _REQUEST.encode(fields)
    context = struct.pack("40xI148x", question.ifindex)  # struct __sk_buff
    result = syscall.test_run(datapath.programs["trace"].descriptor, request, context=context)
    if result.verdict != _PLANNED:
        raise DataplaneError("the datapath did not run the trace")
    plan = _REQUEST.decode(result.packet)["plan"]
    translated = plan["translated"]
    return Plan(
        verdict=plan["verdict"],
        reason=plan["reason"] if plan["verdict"] in ("drop", "refuse") else None,
        to_service=bool(plan["to_service"]),
        source=Endpoint(translated["source"], translated["source_port"]),
        destination=Endpoint(translated["destination"], translated["destination_port"]),
        hop=plan["hop"]["kind"],
        place=plan["place"],
        server_pod=plan["server_pod"],
        policy_verdicts=_policy_verdicts(plan)
        if plan["verdict"] == "track" or plan["reason"] == "policy_denied"
        else {},
    )


def _policy_verdicts(plan: dict[str, Any]) -> dict[str, PolicyVerdict]:
    """The verdicts by direction, for the ends that are local pods, up to the one that drops the flow."""
    verdicts = {}
    pods = (plan["client_pod"], plan["server_pod"])
    for direction, pod, found in zip(ENUMS["direction"], pods, plan["policy_verdicts"], strict=True):
        if pod and plan["standing"] != "exempt":
            ruling = ENUMS["ruling"][found["denies"]]
            verdicts[direction] = PolicyVerdict(found["rule"], ruling != "allow", ruling == "audit")
            if ruling == "deny":
                break
    return verdicts


def read_candidates(datapath: Datapath, question: TraceRequest) -> list[Endpoint]:
    """The backends in the maps among which the programs choose for this question."""
    frontend = datapath.maps["frontends"].get(FrontendKey(*question.destination, question.protocol)._asdict())
    if frontend is None:
        return []
    run = frontend["outsiders" if question.hook == "from_uplink" else "insiders"]
    backends = map(datapath.maps["backends"].get, entries_of(run))
    return [Endpoint(backend["address"], backend["port"]) for backend in backends]
