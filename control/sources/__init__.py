"""Delivers Kubernetes objects, from the API server or from files."""
