"""Pods, Services, slices, policies and Nodes that come, change and go all the time."""

import itertools
import random
import time
from collections import Counter
from contextlib import ExitStack, suppress
from functools import partial
from http.client import HTTPException

from control.lab import objects
from control.lab.host import LabError
from control.lab.pod import Pod
from control.lab.traffic import EchoServer, ask, eventually
from dataplane.errors import DataplaneError
from tests.harness.faults.background import in_background
from tests.harness.faults.cluster import PATIENCE, PORT, allowing, cluster_ips, service, slices
from tests.harness.faults.forbidden import attempts_of, send_once

_COLOURS = ("red", "green", "blue")
_MOST_PODS = 8
_PAUSE = 0.3
_SERVICE_SPECS = (
    {},
    {"type": "NodePort"},
    {"type": "NodePort", "externalTrafficPolicy": "Local"},
    {"sessionAffinity": "ClientIP"},
)


def persistently(action, *arguments):
    """Retry a call for as long as the API server is down."""
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            return action(*arguments)
        except (DataplaneError, OSError, HTTPException):
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)


class Churn:
    """Keeps changing the cluster's objects. Pods have their own thread, since an ADD may wait long."""

    def __init__(self, cluster, seed):
        self._cluster, self._lab = cluster, cluster.lab
        self._pod_random, self._random = random.Random(f"{seed} pods"), random.Random(f"{seed} objects")
        self._numbers = itertools.count(1)
        self._pods, self._members, self._objects = [], {}, {}
        self.steps = Counter()

    def going_on(self):
        pod_steps = (self._add_pod, self._add_pod, self._remove_pod, self._lose_pod, self._relabel)
        object_steps = (self._set_service, self._shift, self._set_policy, self._set_node, self._delete_some)
        return in_background(
            partial(self._run, self._pod_random, pod_steps), partial(self._run, self._random, object_steps)
        )

    def new_pod(self, node, labels):
        """Make a pod that the API server knows but that has no network yet, as before an ADD."""
        name = f"pod-{next(self._numbers)}"
        host_port = {"hostPort": 20000 + int(name[4:]), "containerPort": PORT, "protocol": "tcp"}
        path = self._lab.topology.namespace_for(name)
        pod = Pod(name, path, node, "default", labels, {"portMappings": [host_port]})
        pod.server = ExitStack()
        pending = objects.pod(name, node.name, [""], labels=labels)
        del pending["status"]
        persistently(self._lab.apply, pending)
        pod.uid = persistently(self._lab.control_plane.get, pending)["metadata"]["uid"]
        return pod

    def end_pod(self, pod, *, with_del=True):
        pod.server.close()
        if with_del:
            persistently(pod.cni_del)
        pod.destroy()
        persistently(self._lab.delete, objects.pod(pod.name, pod.node.name, [""]))

    def check(self):
        """With the churn paused, check that the network does what it asked, and that new pods work."""
        for site in self._cluster.sites:
            eventually(site.node.is_ready, PATIENCE)
            self._start(self.new_pod(site.node, {"colour": "red"}))
        for colour in self._members:
            self._set_slices(colour)
        for site, family in itertools.product(self._cluster.sites, (4, 6)):
            for pod in self._pods:
                if "role" not in pod.labels:
                    self._expect(site.client, pod.address(family), {pod.name})
            for colour, members in self._members.items():
                self._expect(site.client, _ips_of(colour)[family], {pod.name for pod in members})

    def clear(self):
        while self._pods:
            self.end_pod(self._pods.pop())
        for name in list(self._objects):
            self._withdraw(name)
        persistently(self._lab.apply, *slices("shifting", self._cluster.servers))

    def _run(self, chance, steps, stopping):
        while not stopping.wait(chance.uniform(0, 2 * _PAUSE)):
            step = chance.choice(steps)
            step()
            self.steps[step.__name__.strip("_")] += 1

    def _expect(self, client, address, names):
        def answers():
            with suppress(ConnectionRefusedError):
                return {ask(client, address, PORT, timeout=1).server for _ in range(4)}
            return set()

        def is_right():
            found = answers()
            assert found <= names and bool(found) == bool(names), (
                f"{client} to {address}: {found}, not {names}"
            )
            return True

        eventually(is_right, PATIENCE)

    def _add_pod(self):
        chance = self._pod_random
        labels = {"colour": chance.choice(_COLOURS)} | chance.choice(({}, {}, {"role": "isolated"}))
        if len(self._pods) >= _MOST_PODS:
            self._remove_pod()
        pod = self.new_pod(chance.choice(self._lab.nodes), labels)
        try:
            self._start(pod)
        except LabError:  # as when a map is full
            self.steps["refused"] += 1
            self.end_pod(pod)

    def _start(self, pod):
        pod.cni_add()
        if "role" in pod.labels:  # its rules must be there from its first packet
            (isolated,) = [site.isolated for site in self._cluster.sites if site.node is pod.node]
            for attempt in attempts_of(self._cluster):
                if attempt.sender is isolated:
                    send_once(pod, attempt)
        pod.server.enter_context(EchoServer(pod, PORT))
        persistently(self._lab.apply, pod.manifest())
        self._pods.append(pod)

    def _remove_pod(self, *, with_del=True):
        if self._pods:
            self.end_pod(self._pods.pop(self._pod_random.randrange(len(self._pods))), with_del=with_del)

    def _lose_pod(self):
        self._remove_pod(with_del=False)

    def _relabel(self):
        if self._pods:
            pod = self._pod_random.choice(self._pods)
            pod.labels["colour"] = self._pod_random.choice(_COLOURS)
            persistently(self._lab.apply, pod.manifest())

    def _set_service(self):
        colour, spec = self._random.choice(_COLOURS), self._random.choice(_SERVICE_SPECS)
        if self._random.random() < 0.5 or colour not in self._members:
            self._withdraw(colour)
            self._publish(colour, service(colour, _number_of(colour), [PORT], **spec))
        self._set_slices(colour)

    def _set_slices(self, colour):
        members = self._members[colour] = [pod for pod in self._pods if pod.labels == {"colour": colour}]
        self._publish(colour, self._objects[colour][0], *slices(colour, members))

    def _shift(self):
        servers = self._random.sample(self._cluster.servers, self._random.randint(1, 2))
        persistently(self._lab.apply, *slices("shifting", servers))

    def _set_policy(self):
        """Change the rules of the pods under traffic, but not what that traffic may do."""
        chance = self._random
        colour, peers = chance.choice(_COLOURS), chance.choice(_COLOURS)
        selected = chance.choice(({"role": "server"}, {"role": "isolated"}, {"colour": colour}))
        rules = [allowing(PORT), allowing(chance.randint(7000, 7009), colour=peers)]
        self._publish(f"for-{colour}", objects.network_policy(f"for-{colour}", selected, ingress=rules))

    def _set_node(self):
        self._publish(f"node-{(number := self._random.randint(50, 52))}", absent_node(number))

    def _delete_some(self):
        if self._objects:
            self._withdraw(self._random.choice(sorted(self._objects)))

    def _publish(self, name, *manifests):
        self._objects[name] = manifests
        persistently(self._lab.apply, *manifests)

    def _withdraw(self, name):
        self._members.pop(name, None)
        persistently(self._lab.delete, *self._objects.pop(name, ()))


def absent_node(number):
    """A Node with no machine behind it."""
    addresses = [f"192.168.77.{number}", f"fd00:77::{number}"]
    return objects.node(
        f"absent-{number}", addresses, [f"10.244.{number}.0/24", f"fd00:10:244:{number}::/64"]
    )


def _number_of(colour):
    return 40 + _COLOURS.index(colour)


def _ips_of(colour):
    return cluster_ips(_number_of(colour))
