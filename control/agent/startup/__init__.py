"""From the command line to a running agent: flags, inputs, and taking over from another agent."""
