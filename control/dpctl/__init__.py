"""Implements the dpctl command. `main` lists its subcommands."""
