"""Benchmarks: the agent beside what it replaces, interleaved in one run."""
