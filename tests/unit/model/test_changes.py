"""Properties of the model under random changes. Few names and addresses make objects collide often."""

import random
from ipaddress import ip_address

import pytest

from control.lab import objects
from control.model import cluster
from dataplane.state import HostPort, PodLink, Protocol
from tests.harness.model.builders import (
    HTTP,
    NODE_ADDRESSES,
    SECOND_ADDRESS,
    Programmed,
    drop,
    endpoint,
    endpoint_slice,
    numbers,
    own_node,
    put,
    service,
)

NAMES = ("a", "b", "c")
SHARED = ("10.96.0.1", "10.96.0.2", "198.51.100.1", NODE_ADDRESSES[0])

seeds = pytest.mark.parametrize("seed", range(25))


def some(rng, items):
    return [item for item in items if rng.random() < 0.5]


def random_service(rng):
    return service(
        rng.choice(NAMES),
        [rng.choice([*SHARED[:2], "None"]), *some(rng, ["fd00:10:96::1"])],
        some(
            rng,
            [
                {**HTTP, "nodePort": rng.choice([0, 80, 30080])},
                {"name": "dns", "port": 53, "protocol": "UDP"},
            ],
        ),
        ingress=[{"ip": ip} for ip in some(rng, SHARED)],
        type=rng.choice(["LoadBalancer", "LoadBalancer", "NodePort", "ExternalName"]),
        externalIPs=some(rng, SHARED),
        internalTrafficPolicy=rng.choice(["Cluster", "Local"]),
        externalTrafficPolicy=rng.choice(["Cluster", "Local"]),
        healthCheckNodePort=rng.choice([31000, 31001]),
        loadBalancerSourceRanges=some(rng, ["192.168.0.0/16", "172.16.0.0/12"]),
        sessionAffinity=rng.choice(["None", "ClientIP"]),
    )


def random_slice(rng, owners=NAMES):
    endpoints = [
        endpoint(
            number,
            rng.choice(["n1", "n2"]),
            [rng.choice("ab")],
            ready=rng.random() < 0.6,
            terminating=rng.random() < 0.3,
        )
        for number in some(rng, range(1, 5))
    ]
    return endpoint_slice(*endpoints, of=rng.choice(owners), name=f"slice-{rng.randrange(4)}")


def random_node(rng):
    if rng.random() < 0.5:
        return own_node(
            rng.choice(["a", "b", None]), [rng.choice([NODE_ADDRESSES[0], SECOND_ADDRESS, "10.0.0.1"])]
        )
    return objects.node(rng.choice(["n2", "n3"]), [f"10.0.0.{rng.randrange(2, 5)}"], ["10.244.2.0/24"])


def random_change(rng):
    manifest = rng.choice([random_service, random_service, random_slice, random_slice, random_node])(rng)
    return drop(manifest) if rng.random() < 0.2 and manifest["metadata"]["name"] != "n1" else put(manifest)


def random_pod(rng, link):
    mapping = HostPort(
        rng.choice([None, ip_address(SECOND_ADDRESS)]), rng.choice([80, 30080]), 8080, Protocol.TCP
    )
    address = ip_address(f"10.244.1.{rng.randrange(2, 9)}")
    return rng.choice([None, PodLink(link, 7, "", "", (address,), host_ports=(mapping,))])


@seeds
def test_any_history_ends_where_a_fresh_start_does(seed):
    rng = random.Random(seed)
    model, current, pods = Programmed(), {}, {}
    for _ in range(20):
        batch = {key: item for _ in range(rng.randint(1, 4)) for key, item in random_change(rng).items()}
        current |= batch
        link, addresses = rng.choice(["dpv1", "dpv2"]), some(rng, [*NODE_ADDRESSES, SECOND_ADDRESS])
        pods[link] = random_pod(rng, link)
        model.add(model.cluster.set_pod(link, pods[link]))
        model.set_addresses(addresses)
        model.apply(batch)

        at_once, one_by_one = Programmed(), Programmed()
        at_once.apply({key: item for key, item in current.items() if item})
        at_once.set_addresses(addresses)
        one_by_one.set_addresses(addresses)
        for key in rng.sample(list(current), len(current)):
            one_by_one.apply({key: current[key]})
        for fresh in (at_once, one_by_one):
            for name in rng.sample(list(pods), len(pods)):
                fresh.add(fresh.cluster.set_pod(name, pods[name]))
            assert fresh.state() == model.state()

    repeated = model.apply(current)
    assert (repeated.frontends, repeated.health_checks) == ({}, {})


@seeds
def test_one_slice_event_touches_one_service(seed, monkeypatch):
    rng = random.Random(seed)
    names = [f"s{number}" for number in range(30)]
    model = Programmed(*(service(name, [f"10.96.1.{number}"]) for number, name in enumerate(names)))
    translated, translate = [], cluster.exposures_of
    monkeypatch.setattr(
        cluster,
        "exposures_of",
        lambda item, *rest: translated.append(item.metadata.name) or translate(item, *rest),
    )
    for serial in range(1, 20):
        number = rng.randrange(30)
        held = endpoint_slice(endpoint(serial), of=names[number], name=f"slice-{serial}")
        for change in [put(held), *some(rng, [drop(held)])]:
            translated.clear()
            assert list(map(str, model.apply(change).frontends)) == [f"10.96.1.{number}:80/TCP"]
            assert translated == [names[number]]


@seeds
def test_the_api_service_never_loses_its_last_backend(seed):
    rng = random.Random(seed)
    api, key = service("kubernetes", ["10.96.0.1"]), "10.96.0.1:80/TCP"
    model = Programmed(api, endpoint_slice(endpoint(9), of="kubernetes", name="slice-0"))
    twin = Programmed(service("twin", ["10.96.0.1"]), endpoint_slice(endpoint(9), of="twin", name="slice-0"))
    expected = {9}
    for _ in range(40):
        if rng.random() < 0.2:
            model.apply(drop(api))
            assert numbers(model.frontends[key].backends) == expected
            model.apply(put(api))
        manifest, change = random_slice(rng, ["kubernetes"]), rng.choice([put, drop, drop])
        model.apply(change(manifest))
        twin.apply(
            change(endpoint_slice(*manifest["endpoints"], of="twin", name=manifest["metadata"]["name"]))
        )
        expected = numbers(twin.frontends[key].backends) or expected
        assert numbers(model.frontends[key].backends) == expected


def test_an_empty_api_service_does_not_inherit_the_backends_of_another():
    thief = service("thief", ["10.96.0.2"], externalIPs=["10.96.0.1"])
    model = Programmed(thief, endpoint_slice(endpoint(6), of="thief"))
    model.apply(put(service("kubernetes", ["10.96.0.1"])))
    assert model.frontends["10.96.0.1:80/TCP"].backends == frozenset()
