"""Everything that touches this node's kernel. Internal, and never imports control."""
