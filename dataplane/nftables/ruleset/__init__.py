"""The rules of the Service table."""
