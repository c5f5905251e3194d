"""The node's network under every backend: uplinks, routes to peers, the tunnel and pods' veths."""
