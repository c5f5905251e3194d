"""Changing a node for as long as a test needs it."""

from contextlib import contextmanager

from control.lab.traffic import eventually
from tests.harness.world import query

BLOCKLIST = "chain early { type filter hook prerouting priority raw; udp sport 19 drop; }"


@contextmanager
def configured(host, *commands):
    """Run `ip` commands that each add something, and delete those things again afterwards."""
    for command in commands:
        host.run("ip", *command.split())
    try:
        yield
    finally:
        for command in reversed(commands):
            host.run("ip", *command.replace("add ", "del ", 1).removesuffix(" nodad").split(), check=False)


@contextmanager
def iptables(host, family, *rules, tool="nft"):
    """Add iptables rules, each with -A or -I, and delete them again afterwards."""
    program = f"ip{'6' * (family == 6)}tables-{tool}"
    for rule in rules:
        host.run(program, *rule.split())
    try:
        yield
    finally:
        for rule in rules:
            host.run(program, *rule.replace("-A ", "-D ").replace("-I ", "-D ").split())


def wait_for_slow_path(node, family):
    """Wait until the node sends this family through its stack, and return the reasons. Only eBPF has any."""

    def reasons():
        return [line for line in query(node, "status")["slowPath"] if f"IPv{family}" in line]

    return eventually(reasons, 30) if query(node, "status")["backend"] == "ebpf" else []


def wait_for_fast_path(node):
    eventually(lambda: "dpvdetour" not in node.run("ip", "link"), 30)
