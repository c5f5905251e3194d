"""Starting and keeping the node in repair while the API server is out of reach."""
