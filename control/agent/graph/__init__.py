"""Keeps this node's part of the service map: the sums of who talked to whom."""
