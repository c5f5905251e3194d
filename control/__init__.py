"""Everything that decides. Internal: the commands are the interface."""
