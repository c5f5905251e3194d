"""Counting and logging the packets that our nftables tables drop. Read `rules` first."""
