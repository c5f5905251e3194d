"""The dataplane-agent command. main.py starts it, and agent.py is the map of its parts."""
