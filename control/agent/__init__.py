"""The dataplane-agent command."""
