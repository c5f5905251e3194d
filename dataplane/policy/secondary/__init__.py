"""Policy on pods' secondary interfaces, which is enforced inside each pod under either backend."""
