"""Counts and logs the packets that our nftables tables drop. Read `rules` first."""
