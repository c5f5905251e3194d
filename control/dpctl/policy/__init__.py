"""Implements `kubectl dataplane policy`.

`suggest` takes what policy must allow from `observed`, the pods from `selectors`, and writes `documents`.
"""
