"""Finding the operator's chains that may drop, mark or untrack a packet before it is routed."""

from collections.abc import Collection, Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

from dataplane.addresses import SOCKET_FAMILY
from dataplane.node.firewall.evaluation import Effect, Outcome, outcome_of, verdict_map_of
from dataplane.node.firewall.packet import ETHERTYPES
from dataplane.node.firewall.rules import (
    BaseChain,
    NetfilterHook,
    Rule,
    RuleExpression,
    RuleTable,
    RuleVerdict,
    VerdictCode,
)

LEGACY_TABLES = ("raw", "mangle")

_OWN_TABLES = ("dataplane", "kube-proxy")  # kube-proxy's rules are not the operator's, and we replace them
_ACTIONS: dict[Outcome, str] = {
    RuleVerdict(VerdictCode.DROP): "drop",
    RuleVerdict(VerdictCode.QUEUE): "drop",
    Effect.MARK: "mark",
    Effect.UNTRACK: "untrack",
}
_KEY, _PROTOCOL, _NFPROTO, _OPERATOR, _OPERAND, _BITWISE_MASK = 2, 1, 15, 2, 3, 4
_BASE, _OFFSET, _NETWORK_HEADER = 2, 3, 1
_DESTINATION_FIELD = {4: (16, 4), 6: (24, 16)}  # offset and size


class PreroutingAction(NamedTuple):
    """What `chain` may do to packets of one IP version: to all, or to those for one packed `destination`."""

    chain: str
    version: int
    verb: str
    destination: bytes | None = None


def early_chains(chains: Iterable[BaseChain]) -> list[BaseChain]:
    """The operator's chains on the prerouting hook, apart from those for NAT.

    Under kube-proxy, a Service's own rule comes first in a NAT chain and ends it.
    """
    return [
        chain
        for chain in chains
        if chain.hook is NetfilterHook.PREROUTING
        and chain.kind != "nat"
        and not chain.table.name.startswith(_OWN_TABLES)
    ]


def actions_of(chains: Collection[BaseChain]) -> set[PreroutingAction]:
    """All that these chains, and those that they lead to, may do to packets."""
    return {
        action
        for version in SOCKET_FAMILY
        for chain in chains
        if chain.sees(version)
        for action in _walk(chain, version)
    }


def _walk(base: BaseChain, version: int) -> Iterator[PreroutingAction]:
    table = base.table
    place = (
        f"{table.name} of legacy {table.family}tables" if table.is_legacy else f"{table.family} {table.name}"
    )
    name = f"chain {base.name} of table {place}"
    if base.policy is VerdictCode.DROP:
        yield PreroutingAction(name, version, "drop")
    waiting, seen = [base.name], {base.name}
    while waiting:
        for rule in table.rules(waiting.pop()):
            is_for_version, destination = _version_and_destination(rule, version)
            for outcome in _outcomes(table, rule) if is_for_version else ():
                if verb := _ACTIONS.get(outcome):
                    yield PreroutingAction(name, version, verb, destination)
                elif isinstance(outcome, RuleVerdict) and outcome.chain and outcome.chain not in seen:
                    seen.add(outcome.chain)
                    waiting.append(outcome.chain)


def _outcomes(table: RuleTable, rule: Rule) -> Iterator[Outcome]:
    for expression in rule:
        if name := verdict_map_of(expression):
            elements = table.elements(name)
            if elements is None:  # too many to read, as in a blocklist
                yield RuleVerdict(VerdictCode.DROP)
            yield from {element.verdict for element in elements or () if element.verdict}
        elif outcome := outcome_of(expression):
            yield outcome


def _version_and_destination(rule: Rule, version: int) -> tuple[bool, bytes | None]:
    """Whether the rule can apply to this IP version, and the one destination that it is for, if it says."""
    is_for_version, destination = True, None
    family = {_NFPROTO: bytes([SOCKET_FAMILY[version]]), _PROTOCOL: ETHERTYPES[version]}
    offset, size = _DESTINATION_FIELD[version]
    steps = [expression for expression in rule if not _masks_nothing(expression)]
    for load, test in pairwise(steps):
        if test.name != "cmp" or test.number(_OPERATOR):
            continue
        value = test.value(_OPERAND)
        if load.name == "meta" and load.number(_KEY) in family:
            is_for_version &= value == family[load.number(_KEY)]
        elif load.name == "payload" and (load.number(_BASE), load.number(_OFFSET), len(value)) == (
            _NETWORK_HEADER,
            offset,
            size,
        ):
            destination = value
    return is_for_version, destination


def _masks_nothing(expression: RuleExpression) -> bool:
    return expression.name == "bitwise" and set(expression.value(_BITWISE_MASK)) == {0xFF}
