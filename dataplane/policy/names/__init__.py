"""Learns the addresses that rules with domain names allow, from the DNS replies that go to pods.

`reassembly` and `answers` read the replies, for both backends. `tap` and `address_sets` serve nftables.
"""
