"""The kubectl plugin `kubectl dataplane`, which is dpctl for all nodes at once.

It runs on a laptop, so nothing here may import what needs root, bcc or Linux.
"""
