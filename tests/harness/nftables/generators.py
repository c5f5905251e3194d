"""Random frontends and policy changes. A seed gives the same ones."""

from ipaddress import ip_network

from dataplane.policy_state import Group, Membership, Peers, PortRange, Rule, RuleAction, Subject
from dataplane.state import Affinity, Protocol
from tests.harness.nftables.rules import changes, prefixes
from tests.harness.nftables.values import SERVERS, endpoints, frontend

RANGES = {4: ["0.0.0.0/0", "10.0.0.0/8", "10.1.2.3/32"], 6: ["::/0", "fd00::/8", "fd00::1/128"]}


HOSTS = prefixes("10.0.0.1", "10.0.0.2", "10.0.0.3", "fd00::1", "fd00::2")
NETWORKS = prefixes("0.0.0.0/0", "10.0.0.0/9", "10.128.0.0/9", "10.1.0.0/16", "::/0", "fd00::/8", "fd00::1")
GROUPS = [Group("a"), Group("b"), Group("a", of_networks=True), Group("b", of_networks=True)]


def random_frontend(chance, family):
    def some():
        return chance.sample(list(SERVERS[family].values()), chance.randint(0, 2))

    return frontend(
        *some(),
        outsider_backends=chance.choice([None, endpoints(*some())]),
        drops_when_empty=chance.random() < 0.5,
        affinity=chance.choice([None, Affinity(chance.choice([0, 7, 2**32 - 1]), chance.choice([1, 86400]))]),
        source_ranges=chance.choice([None, frozenset([ip_network(chance.choice(RANGES[family]))])]),
    )


def random_ruleset(chance):
    def some(make, most):
        return tuple(make() for _ in range(chance.randint(0, most)))

    def peers():
        return Peers(chance.choice(GROUPS), chance.choice([None, *GROUPS]))

    def any_ports():
        first = chance.choice([0, 1, 2, 4, 6, 8, 65535])
        return PortRange(
            chance.choice([Protocol.TCP] * 5 + [*Protocol]), first, chance.choice([first] * 5 + [65535])
        )

    def any_rule():
        matches = (chance.choice([None, some(peers, 2)]), chance.choice([None, some(any_ports, 12)]))
        return Rule(chance.choice(list(RuleAction)), "policy", chance.choice("xyz"), *matches)

    return some(lambda: some(any_rule, 3), 3)


def random_changes(chance, state):
    subjects = {
        link: Subject(random_ruleset(chance), random_ruleset(chance)) if chance.random() < 0.8 else None
        for link in chance.sample(["dpv0", "dpv1", "dpv2"], chance.randint(0, 2))
    }
    named = {group for each in (state.subjects | subjects).values() if each for group in each.groups}
    groups = dict.fromkeys(state.groups.keys() - named)
    for group in sorted(named):
        candidates = sorted(NETWORKS if group.of_networks else HOSTS)
        before, after = state.groups.get(group, set()), set(chance.sample(candidates, chance.randint(0, 3)))
        groups[group] = Membership(after - before, before - after)
    return changes(subjects, groups)
