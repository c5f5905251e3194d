"""Translates Kubernetes objects into desired state, without any I/O. Start reading at `cluster`."""
