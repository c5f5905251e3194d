"""Evaluating one rule against a packet. Whatever is unknown about either leaves both outcomes possible."""

from collections.abc import Iterator
from enum import Enum, auto

from dataplane.node.firewall.extensions import Answer, all_of, invert_if, passes
from dataplane.node.firewall.packet import Field, SamplePacket
from dataplane.node.firewall.rules import (
    EXTENSION_INFO,
    KeyRange,
    Rule,
    RuleExpression,
    RuleTable,
    RuleVerdict,
    VerdictCode,
)

CONTINUE = RuleVerdict(VerdictCode.CONTINUE)


class Effect(Enum):
    """What a rule may do to a packet besides giving a verdict."""

    MARK = auto()
    UNTRACK = auto()


Outcome = RuleVerdict | Effect

_REGISTER = 1  # the first attribute of all that load or test one
_OPERATOR, _OPERAND, _RANGE_END = 2, 3, 4
_EQUAL, _NOT_EQUAL, _LESS, _LESS_OR_EQUAL, _GREATER, _GREATER_OR_EQUAL = range(6)
_BITWISE_RESULT, _BITWISE_MASK, _BITWISE_XOR, _BITWISE_OPERATOR = 2, 4, 5, 6
_LOOKUP_SET, _LOOKUP_KEY, _LOOKUP_RESULT, _LOOKUP_IS_INVERTED = 1, 2, 3, 5
_SET_KEY, _META_MARK = 2, 3  # ct has the same number for its mark
_CT_TARGET_UNTRACKS = 0x3
_TARGETS: dict[str | None, Outcome] = {
    "REJECT": RuleVerdict(VerdictCode.DROP),
    "NFQUEUE": RuleVerdict(VerdictCode.QUEUE),
    "SYNPROXY": RuleVerdict(VerdictCode.QUEUE),
    "MARK": Effect.MARK,
    "CONNMARK": Effect.MARK,
    "HMARK": Effect.MARK,
    "TPROXY": Effect.MARK,
    "NOTRACK": Effect.UNTRACK,
}
_STATEMENTS: dict[str, Outcome] = {
    "reject": RuleVerdict(VerdictCode.DROP),
    "queue": RuleVerdict(VerdictCode.QUEUE),
    "synproxy": RuleVerdict(VerdictCode.QUEUE),
    "notrack": Effect.UNTRACK,
    "counter": CONTINUE,
    "log": CONTINUE,
}


def outcomes(table: RuleTable, rule: Rule, packet: SamplePacket) -> set[Outcome]:
    """All that a rule may do to a packet. CONTINUE is among them unless the rule is sure to end the chain."""
    registers, found = _Registers(), set[Outcome]()
    for expression in rule:
        answer: Answer = True
        if verdict_map_of(expression):
            return found | _mapped(registers, expression, table)
        if (outcome := outcome_of(expression)) is None:
            answer = _test(registers, expression, table, packet)
        elif isinstance(outcome, Effect):
            # A mark that may be set is unknown. A packet is taken for tracked invert_if it surely is not.
            if outcome is Effect.MARK or CONTINUE not in found:
                found.add(outcome)
        elif outcome != CONTINUE:
            return found | {outcome}
        if answer is False:
            break
        if answer is None:
            found.add(CONTINUE)
    return found | {CONTINUE}


def verdict_map_of(expression: RuleExpression) -> str | None:
    """The name of the map from which an expression takes a verdict, if it does."""
    is_verdict = expression.name == "lookup" and expression.attributes.get(_LOOKUP_RESULT) == bytes(4)
    return expression.text(_LOOKUP_SET) if is_verdict else None


def outcome_of(expression: RuleExpression) -> Outcome | None:
    """The verdict or effect of an expression, or None for one that only loads or tests."""
    if expression.name == "target":
        if expression.extension == "CT" and expression.attributes[EXTENSION_INFO][0] & _CT_TARGET_UNTRACKS:
            return Effect.UNTRACK
        return _TARGETS.get(expression.extension, CONTINUE)
    if expression.name in ("meta", "ct", "payload") and _REGISTER not in expression.attributes:  # it writes
        is_mark = expression.name != "payload" and expression.number(_SET_KEY) == _META_MARK
        return Effect.MARK if is_mark else CONTINUE
    return expression.verdict or _STATEMENTS.get(expression.name)


class _Registers:
    """nftables' registers, as fields by the offset at which they were loaded.

    The key of a concatenation is several fields in a row.
    """

    def __init__(self) -> None:
        self._fields: dict[int, Field | None] = {}

    def __setitem__(self, register: int, field: Field | None) -> None:
        self._fields[_offset(register)] = field

    def forget(self) -> None:
        self._fields.clear()

    def get(self, register: int, size: int) -> Field:
        return (*(self._fields.get(_offset(register)) or ()), *[None] * size)[:size]

    def holds(self, register: int, element: KeyRange) -> Answer:
        return all_of(self._parts_within(_offset(register), element))

    def _parts_within(self, start: int, element: KeyRange) -> Iterator[Answer]:
        at = 0
        while at < len(element.first):
            if not (field := self._fields.get(start + at)):
                yield None
                return
            first, last = element.first[at : at + len(field)], element.last[at : at + len(field)]
            yield _within(field[: len(first)], first, last)
            at += -len(field) % 4 + len(field)


def _offset(register: int) -> int:
    """A register's offset in bytes.

    Registers 1 to 4 have 16 bytes each. From 8 on, the same space is numbered in words.
    """
    return 16 * register if register < 8 else 4 * (register - 4)


def _within(field: Field, first: bytes, last: bytes) -> Answer:
    lowest, highest = (bytes(fill if byte is None else byte for byte in field) for fill in (0, 255))
    if highest < first or lowest > last:
        return False
    return True if first <= lowest and highest <= last else None


def _test(
    registers: _Registers, expression: RuleExpression, table: RuleTable, packet: SamplePacket
) -> Answer:
    """Evaluate an expression that loads or tests. Returns whether the rule goes on."""
    register = expression.number(_REGISTER)
    match expression.name:
        case "payload" | "meta" | "ct" | "fib":
            registers[register] = packet.load(expression)
        case "immediate":
            registers[register] = None
        case "bitwise":
            registers[expression.number(_BITWISE_RESULT)] = _masked(registers, expression)
        case "cmp":
            operand = expression.value(_OPERAND)
            return _compare(registers.get(register, len(operand)), expression.number(_OPERATOR), operand)
        case "range":
            bounds = KeyRange(expression.value(_OPERAND), expression.value(_RANGE_END))
            return invert_if(expression.number(_OPERATOR), registers.holds(register, bounds))
        case "lookup" if _LOOKUP_RESULT not in expression.attributes:
            answers = [answer for _, answer in _look_up(registers, expression, table)]
            is_missing = all_of(invert_if(True, answer) for answer in answers)
            return invert_if(not expression.number(_LOOKUP_IS_INVERTED), is_missing)
        case "match":
            return passes(packet, expression)
        case _:
            registers.forget()
            return None
    return True


def _masked(registers: _Registers, bitwise: RuleExpression) -> Field | None:
    if bitwise.number(_BITWISE_OPERATOR):
        return None
    mask, flipped = bitwise.value(_BITWISE_MASK), bitwise.value(_BITWISE_XOR)
    field = registers.get(bitwise.number(_REGISTER), len(mask))
    return tuple(
        None if byte is None and bits else (byte or 0) & bits ^ flips
        for byte, bits, flips in zip(field, mask, flipped, strict=True)
    )


def _compare(field: Field, operator: int, operand: bytes) -> Answer:
    first = bytes(len(operand)) if operator in (_LESS_OR_EQUAL, _GREATER) else operand
    last = b"\xff" * len(operand) if operator in (_GREATER_OR_EQUAL, _LESS) else operand
    return invert_if(operator in (_NOT_EQUAL, _LESS, _GREATER), _within(field, first, last))


def _look_up(
    registers: _Registers, lookup: RuleExpression, table: RuleTable
) -> Iterator[tuple[RuleVerdict, Answer]]:
    """Yield the verdict of each element that may hold the key, up to one that surely does."""
    elements = table.elements(lookup.text(_LOOKUP_SET))
    if elements is None:
        yield RuleVerdict(VerdictCode.ACCEPT), None
    for element in elements or ():
        if (answer := registers.holds(lookup.number(_LOOKUP_KEY), element)) is not False:
            yield element.verdict or CONTINUE, answer
        if answer:
            return


def _mapped(registers: _Registers, lookup: RuleExpression, table: RuleTable) -> set[Outcome]:
    found = list(_look_up(registers, lookup, table))
    missed = [] if any(answer for _, answer in found) else [CONTINUE]
    return {*(verdict for verdict, _ in found), *missed}
