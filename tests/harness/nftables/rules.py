"""Short ways to write policy."""

from ipaddress import ip_network

from dataplane.policy_state import (
    Group,
    Membership,
    Peers,
    PolicyChanges,
    PortRange,
    Rule,
    RuleAction,
    prefix_of,
)
from dataplane.state import Protocol

FRIENDS = Group("friends")
DENY_ALL = Rule(RuleAction.DENY, "default/isolation", "")
CLOSED = ((DENY_ALL,),)


def prefixes(*networks):
    return frozenset(prefix_of(ip_network(each)) for each in networks)


def joining(*networks):
    return Membership(joined=prefixes(*networks))


def leaving(*networks):
    return Membership(left=prefixes(*networks))


def ports(*numbers):
    return tuple(PortRange(protocol, number, number) for protocol in Protocol for number in numbers)


def rule(action, group=None, on=None, but=None, name="rule"):
    return Rule(action, "default/policy", name, (Peers(group, but),) if group else None, on)


def only(group=None, on=None, but=None):
    return ((rule(RuleAction.ALLOW, group, on, but), DENY_ALL),)


def changes(subjects=None, groups=None, audit=False):
    return PolicyChanges(groups or {}, subjects or {}, audit)
