"""Rounds of faults in a seeded order, under traffic and churn, and the checks after each."""

import random
import re
import time
from collections import Counter
from contextlib import ExitStack, contextmanager

from control.lab.host import LabError
from control.lab.traffic import eventually
from tests.harness import vanishing
from tests.harness.agents import status
from tests.harness.faults import (
    api_faults,
    collisions,
    damage,
    hijacks,
    kills,
    lost_state,
    pressure,
    rolls,
    state,
)
from tests.harness.faults.allowed import AllowedTraffic
from tests.harness.faults.background import at_once
from tests.harness.faults.churn import Churn
from tests.harness.faults.cluster import PATIENCE
from tests.harness.faults.forbidden import ForbiddenTraffic
from tests.harness.faults.grace_periods import clock
from tests.harness.faults.resource_usage import ResourceUsage

OF_THE_CLUSTER = (
    collisions.ask_dns_in_turn,
    api_faults.claim_api_servers_address,
    api_faults.wreck_and_start_in_blackhole,
    api_faults.restart_api_server,
    api_faults.blackhole_api_server,
    api_faults.start_agents_in_blackhole,
    pressure.fill_every_map,
    hijacks.hoard_connections,
    hijacks.claim_open_connections,
    hijacks.claim_an_older_services_address,
    vanishing.vanish_clients,
)
DEADLY = (
    lost_state.spoil_assignments_while_agent_is_down,
    kills.kill_at_any_moment,
    kills.kill_during_add,
    kills.kill_during_sync,
    rolls.roll_and_perhaps_undo,
    api_faults.start_agents_in_blackhole,
    api_faults.wreck_and_start_in_blackhole,
)
SURVIVABLE = (
    api_faults.restart_api_server,
    api_faults.blackhole_api_server,
    api_faults.claim_api_servers_address,
    damage.flap_carrier,
    damage.flap_uplink,
    damage.flap_own_links,
    damage.delete_tunnel,
    damage.delete_routes,
    damage.turn_off_forwarding,
    lost_state.spoil_assignments,
    damage.delete_one_hook_or_table,
    damage.delete_all_hooks_and_tables,
    pressure.fill_every_map,
    pressure.flood_flow_table,
    collisions.ask_dns_in_turn,
    collisions.redial_a_server_that_closed_first,
    hijacks.hoard_connections,
    hijacks.claim_open_connections,
    hijacks.claim_an_older_services_address,
    vanishing.vanish_clients,
)

_OF_ABSENT_NODES = re.compile(r"pods on Nodes? (absent-\d+,? )+are unreachable")
_ALARMS = re.compile(r"^.*(?:Traceback|nft did not end).*$", re.MULTILINE)
_UNCHURNED_RULES = re.compile(r"dataplane, chain|_policy, chain judge")


class Storm(ExitStack):
    """Strikes a cluster with rounds of faults.

    What the nodes hold when it begins is what they must hold whenever the churn has been cleared.
    """

    def __init__(self, cluster, seed, *, is_long):
        super().__init__()
        self.cluster, self.seed, self.is_long = cluster, seed, is_long
        self.nodes = cluster.lab.nodes
        self.churn = Churn(cluster, seed)
        self.allowed, self.forbidden = AllowedTraffic(cluster), ForbiddenTraffic(cluster)
        self.struck = Counter()
        self._rounds = 0
        self.kills_agents = False

    def begin(self):
        self.enter_context(self.allowed.flowing())
        self.fresh = self._states_at_rest()
        self.enter_context(self.forbidden.flowing())
        return self

    def round(self, faults):
        self._rounds += 1
        self.kills_agents = not set(faults).isdisjoint(DEADLY)
        order = random.Random(f"{self.seed} {self._rounds}").sample(faults, len(faults))
        with self.churn.going_on():
            for fault in order:
                print(f"{clock()} round {self._rounds}: {fault.__name__}", flush=True)
                self._strike(fault, f"{self.seed} {self._rounds} {fault.__name__}")
                self.struck[fault] += 1
                assert not (complaints := self.complaints()), "\n".join(complaints[:40])
        print(f"{clock()} round {self._rounds}: checks", flush=True)
        self.churn.check()
        if self.kills_agents:
            self._compare_with_a_start_from_nothing()
        self.churn.clear()
        self.wait_until_none(self.differences)
        self.allowed.wait_for_all()
        print(f"{clock()} round {self._rounds}: {self.resource_usage()}", flush=True)
        assert not (complaints := self.complaints()), "\n".join(complaints[:40])

    def complaints(self):
        """The traffic's failures since the last call, and the alarms in the agents' logs."""
        alarms = [
            f"{node.name} logged: {line}" for node in self.nodes for line in _ALARMS.findall(node.agent_log())
        ]
        return [*self.allowed.take_failures(), *self.forbidden.take_breaches(), *alarms]

    def differences(self, wanted=None):
        def of(node):
            lines = state.differences((wanted or self.fresh)[node], state.read(node))
            lines += [line for line in status(node)["problems"] if not _OF_ABSENT_NODES.match(line)]
            return [f"{node.name} {line}" for line in lines]

        return [line for lines in at_once(of, self.nodes) for line in lines]

    def resource_usage(self):
        return dict(
            zip(self.nodes, at_once(lambda node: ResourceUsage.of(node.agent.pid), self.nodes), strict=True)
        )

    @contextmanager
    def repair_of(self, site, *parts, resets=False, exposes=lambda attempt: False):
        """Wrap some damage, and then wait until `parts` hold all that they did at first and traffic flows."""
        node = site.node

        def missing():
            now = state.read(node, parts)
            lost = [line for part in parts for line in self.fresh[node][part] - now[part]]
            return [line for line in lost if not line.startswith("table") or _UNCHURNED_RULES.search(line)]

        with (
            self.allowed.outage(resets=resets),
            self.forbidden.exposed(lambda attempt: attempt.enforcer is node and exposes(attempt)),
        ):
            yield
            self.wait_until_none(missing)

    @staticmethod
    def wait_until_none(find):
        def is_none():
            try:
                found = find()
            except LabError as error:  # a link went while it was being read
                found = [str(error)]
            if found:
                time.sleep(0.2)  # looking takes time from the agents
            assert not found, "\n".join(found[:40])
            return True

        eventually(is_none, PATIENCE)

    def _states_at_rest(self):
        return dict(zip(self.nodes, at_once(_state_at_rest, self.nodes), strict=True))

    def _compare_with_a_start_from_nothing(self):
        """Check that agents on emptied nodes reach the state that these agents built change by change."""
        before_restart = self._states_at_rest()
        with self.allowed.outage(resets=True), self.forbidden.exposed(lambda attempt: True):
            at_once(damage.start_from_nothing, self.cluster.sites)
        self.wait_until_none(lambda: self.differences(before_restart))

    def _strike(self, fault, seed):
        """Apply a fault to the cluster, or to every node at once with a seed for each."""
        if fault in OF_THE_CLUSTER:
            fault(self, random.Random(seed))
        else:
            at_once(
                lambda site: fault(self, site, random.Random(f"{seed} {site.backend}")), self.cluster.sites
            )


def _state_at_rest(node):
    """Read the node's state once it stops changing. An agent deletes what it replaced a few seconds later."""

    def unless_it_changes():
        before = state.read(node)
        time.sleep(2.5)
        unsettled = state.differences(before, state.read(node))
        unsettled += [line for line in before["maps"] if " of no " in line]
        assert not unsettled, f"{node.name} does not come to rest:\n" + "\n".join(unsettled[:40])
        return before

    return eventually(unless_it_changes, PATIENCE)
