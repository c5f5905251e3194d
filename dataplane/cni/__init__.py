"""The CNI plugin: its shim, its protocol and address management."""
