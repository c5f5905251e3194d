"""Chains of others that drop forwarded packets."""

import re
from collections.abc import Iterator

from control.doctor.findings import Finding, shell
from control.doctor.patient import Patient
from dataplane.node.firewall import HARM, DroppingChain, find_dropping_chains

# nft parses its arguments again, whatever the shell's quotes say.
_PLAIN_NAME = re.compile(r"[A-Za-z][\w.-]*", re.ASCII)


def check_forwarding(_patient: Patient) -> Iterator[Finding]:
    for chain in find_dropping_chains():
        change = "set its policy to accept" if chain.by_policy else "delete its rule that drops everything"
        yield Finding(
            f"{chain} {HARM}",
            f"If nothing relies on that, {change}, also in the firewall's configuration. "
            "Otherwise have it accept all traffic from and to the pod CIDRs.",
            _accepting(chain) if chain.by_policy else None,
        )


def _accepting(chain: DroppingChain) -> str | None:
    if chain.is_legacy:
        return shell(chain.family, "-P", chain.name, "ACCEPT")
    if _PLAIN_NAME.fullmatch(chain.table) and _PLAIN_NAME.fullmatch(chain.name):
        return shell("nft", "chain", chain.family, chain.table, chain.name, "{ policy accept; }")
    return None
