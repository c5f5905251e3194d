"""Finding the faults of a node, and collecting its state for a bug report."""
