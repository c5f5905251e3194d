"""Finds the faults of a node (`dpctl doctor`), and collects its state for a bug report (`dpctl dump`)."""
