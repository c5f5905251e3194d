"""Encrypting pods' traffic between nodes with the kernel's WireGuard. Start at encryption.py."""
