"""The netfilter rules of others: reading them, and telling what they do to a packet."""
