"""The agent's side of CNI: answering the container runtime, and pods whose record was lost."""
