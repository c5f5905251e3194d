"""Runs in the emulator's first network namespace, and prints conntrack's size after each step as JSON."""

import json
import logging
import sys
from pathlib import Path

from pyroute2 import IPRoute

from dataplane.kernel import conntrack_size, sysctl
from dataplane.limits import Limits
from dataplane.nftables.backend import NetlinkBackend
from dataplane.problems import Problems
from tests.harness.vm.emulator import is_guest

NAMES = ("netfilter/nf_conntrack_max", "netfilter/nf_conntrack_buckets")


def size():
    return [int(sysctl.read(name)) for name in NAMES]


def uninstall():
    for remnant in sysctl.leftovers("node"):
        remnant.remove()


def main():
    if not is_guest():
        sys.exit("this changes settings of the whole machine, so it runs only in a guest")
    problems = Problems(logging.getLogger())
    conntrack_size.make_room(problems)
    seen = {"loads conntrack": Path("/sys/module/nf_conntrack").exists()}
    with IPRoute() as iproute:
        backend = NetlinkBackend(iproute, problems, Limits(), 3600)
        for name in NAMES:
            sysctl.ensure(name, "4096")
        backend.activate()
        seen["raised"] = size()
        uninstall()
        seen["restored"] = size()
        for label, own in (("larger", "1000000"), ("unlimited", "0")):
            sysctl.ensure(NAMES[0], own)
            backend.maintain()
            seen[label] = size()[0]
    print(json.dumps(seen))


if __name__ == "__main__":
    main()
