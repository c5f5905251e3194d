"""What dpctl can ask the agent: the query socket, its answers, and traces."""
