"""The helpers and fixtures that tests share. Tests import from here, and never from each other."""
