"""What each policy has denied."""

from collections import Counter
from collections.abc import Callable, Mapping

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily

from dataplane.policy_state import Rule


class Denials:
    """Counts denials by policy. A series goes with the last of its policy's rules, which bounds them."""

    def __init__(self, rule_named: Callable[[int], Rule | None], mode: str) -> None:
        self._rule_named, self._mode = rule_named, mode
        self._by_policy: Counter[tuple[str, str]] = Counter()
        self._last: dict[int, int] = {}
        self._source: object = None

    def update(self, source: object, by_rule: Mapping[int, int]) -> None:
        """Take new counts by rule. A new `source` has counted from zero, as has a rule whose count fell."""
        if source is not self._source:
            self._source, self._last = source, dict.fromkeys(self._last, 0)
        rules = {each: rule for each in {*by_rule, *self._last} if (rule := self._rule_named(each))}
        sums = Counter({labels: self._by_policy[labels] for labels in map(self._labels_of, rules.values())})
        for each, rule in rules.items():
            count, last = by_rule.get(each, 0), self._last.get(each, 0)
            sums[self._labels_of(rule)] += count - last if count >= last else count
        self._by_policy, self._last = sums, {each: by_rule.get(each, 0) for each in rules}

    def metric(self) -> Metric:
        family = CounterMetricFamily(
            "dataplane_policy_denials",
            "Packets that a policy dropped or, under audit, connections that it would have.",
            labels=["policy", "mode"],
        )
        for labels, count in sorted(self._by_policy.items()):
            family.add_metric(labels, count)
        return family

    def _labels_of(self, rule: Rule) -> tuple[str, str]:
        return rule.policy, "audit" if rule.is_audited else self._mode
