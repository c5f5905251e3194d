"""Following a packet through the chains of others, to tell whether they are sure to drop it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from dataplane.addresses import Address
from dataplane.node.firewall.evaluation import CONTINUE, Effect, Outcome, outcomes
from dataplane.node.firewall.packet import NO_LINK, ConntrackState, SamplePacket
from dataplane.node.firewall.rules import BaseChain, NetfilterHook, Rule, RuleTable, VerdictCode

# The most rules that one Traversal evaluates.
# Thousands of ports, each with a rule of its own, would take minutes.
_MOST_STEPS = 100_000


class Drop(NamedTuple):
    """Where a packet is dropped.

    `chain` has the rule that drops, or is None for the policy of `base`. `visited` lists the chains passed,
    in order.
    """

    base: BaseChain
    chain: str | None
    visited: tuple[str, ...]


class Examples(NamedTuple):
    """Addresses that a packet's unknown one may be, and some that it is not.

    A rule that treats only the second kind differently, such as one that trusts the pods, is then
    known not to apply.
    """

    possible: Sequence[Address] = ()
    impossible: Sequence[Address] = ()


class _ChainExits(NamedTuple):
    """How a packet may leave a chain. `dropped_in` is the last chain that may drop it."""

    may_pass: bool
    may_return: bool
    dropped_in: str | None


class Traversal:
    """Follows packets through base chains, and the chains that those lead to.

    Each packet must be `pattern` with more of it known, so that rules which cannot match that are skipped.
    """

    def __init__(
        self, chains: Iterable[BaseChain], pattern: SamplePacket, examples: Examples | None = None
    ) -> None:
        relevant = (each for each in chains if each.sees(pattern.version) and each.kind != "nat")
        self._chains = sorted(relevant, key=lambda each: each.priority)
        self._pattern, self._examples = pattern, examples or Examples()
        self._rules: dict[tuple[RuleTable, str, NetfilterHook], list[Rule]] = {}
        self._packet, self._steps = pattern, 0
        self._exits: dict[str, _ChainExits] = {}

    def drops(self, packet: SamplePacket) -> list[Drop]:
        """A Drop for each base chain that is sure to drop the packet, even if an earlier one accepts it."""
        on_hook = [each for each in self._chains if each.hook is packet.hook]
        if not on_hook or self._steps > _MOST_STEPS:
            return []
        self._pass_prerouting(packet)
        self._packet = self._packet._replace(hook=packet.hook, link_out=packet.link_out)
        return [drop for chain in on_hook if (drop := self._drop_in(chain))]

    def leaves_untracked(self, packet: SamplePacket) -> bool:
        """Whether the prerouting chains are sure to exempt the packet from conntrack."""
        self._pass_prerouting(packet)
        return self._packet.state is ConntrackState.UNTRACKED

    def _pass_prerouting(self, packet: SamplePacket) -> None:
        """Run the prerouting chains, only to learn whether they mark the packet or leave it untracked."""
        self._packet = packet._replace(hook=NetfilterHook.PREROUTING, link_out=NO_LINK)
        for chain in self._chains:
            if chain.hook is NetfilterHook.PREROUTING:
                self._drop_in(chain)

    def _drop_in(self, base: BaseChain) -> Drop | None:
        self._exits = {}
        exits = self._follow(base.table, base.name)
        if exits.may_pass or (exits.may_return and base.policy is VerdictCode.ACCEPT):
            return None
        return Drop(base, None if exits.may_return else exits.dropped_in, tuple(self._exits))

    def _follow(self, table: RuleTable, chain: str) -> _ChainExits:
        if chain not in self._exits:
            self._exits[chain] = _ChainExits(
                True, False, None
            )  # rules that change while they are read can loop
            self._exits[chain] = self._run(table, chain)
        return self._exits[chain]

    def _run(self, table: RuleTable, chain: str) -> _ChainExits:
        may_pass = may_return = False
        dropped_in = None
        for rule in self._rules_of(table, chain):
            self._steps += 1
            found = self._outcomes(table, rule)
            goes_on = CONTINUE in found
            for outcome in sorted(found - {CONTINUE}, key=str):
                if isinstance(outcome, Effect):
                    self._apply(outcome)
                elif outcome.code in (VerdictCode.JUMP, VerdictCode.GOTO):
                    inner = self._follow(table, outcome.chain)
                    may_pass |= inner.may_pass
                    dropped_in = inner.dropped_in or dropped_in
                    goes_on |= inner.may_return and outcome.code is VerdictCode.JUMP
                    may_return |= inner.may_return and outcome.code is VerdictCode.GOTO
                else:
                    may_pass |= outcome.code in (VerdictCode.ACCEPT, VerdictCode.QUEUE)
                    may_return |= outcome.code is VerdictCode.RETURN
                    goes_on |= outcome.code is VerdictCode.BREAK
                    dropped_in = chain if outcome.code is VerdictCode.DROP else dropped_in
            if not goes_on:
                return _ChainExits(may_pass, may_return, dropped_in)
        return _ChainExits(may_pass, True, dropped_in)

    def _apply(self, effect: Effect) -> None:
        if effect is Effect.MARK:
            self._packet = self._packet._replace(mark=None)
        else:
            self._packet = self._packet._replace(state=ConntrackState.UNTRACKED)

    def _rules_of(self, table: RuleTable, chain: str) -> list[Rule]:
        now = self._packet
        if (key := (table, chain, now.hook)) not in self._rules:
            general = self._pattern._replace(hook=now.hook, link_out=now.link_out, mark=None)
            variants = (general, general._replace(state=ConntrackState.UNTRACKED))
            self._rules[key] = [
                rule
                for rule in table.rules(chain)
                if any(outcomes(table, rule, each) != {CONTINUE} for each in variants)
            ]
        return self._rules[key]

    def _outcomes(self, table: RuleTable, rule: Rule) -> set[Outcome]:
        packet = self._packet
        found = outcomes(table, rule, packet)
        # The examples do not narrow a lookup: its set may hold an impossible address beside possible ones.
        if (
            (packet.source and packet.destination)
            or len(found) == 1
            or any(each.name == "lookup" for each in rule)
        ):
            return found
        possible, impossible = (
            {outcome for each in addresses for outcome in outcomes(table, rule, packet.completed_by(each))}
            for addresses in self._examples
        )
        return found - (impossible - possible - {CONTINUE})
