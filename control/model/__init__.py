"""Pure translation of Kubernetes objects into desired state. No I/O."""
