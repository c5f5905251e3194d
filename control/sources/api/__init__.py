"""Watches objects on the API server, and makes the agent's few writes to it. Start reading at `source`."""
