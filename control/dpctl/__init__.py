"""The dpctl command."""
