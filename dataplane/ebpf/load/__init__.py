"""Compiling the programs, pinning them, and migrating the maps of an earlier load."""
