"""Parses addresses as the API server accepts them: for compatibility, 010.0.0.1 stands for 10.0.0.1."""

import re
from ipaddress import ip_network

from dataplane.addresses import Address, Network, parse_address

_LEADING_ZEROS = re.compile(r"\b0+(?=\d)")


def parse_ip(text: str) -> Address:
    try:
        return parse_address(text)
    except ValueError:
        return parse_address(_LEADING_ZEROS.sub("", text))


def parse_cidr(text: str) -> Network:
    """Parse a CIDR, ignoring spaces around it and host bits in it."""
    return ip_network(_LEADING_ZEROS.sub("", text.strip()), strict=False)
