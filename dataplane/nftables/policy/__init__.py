"""Network policy as a table of its own, on the node or inside a pod."""
