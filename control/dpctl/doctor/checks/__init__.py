"""Holds the doctor's checks, in a module for each topic.

A check is a function `check_NAME(context: CheckContext)` that changes nothing and yields a `Finding` for each
fault. The table `CHECKS` in `doctor/run.py` lists them all. A check that reads `context.agent` or
`context.desired` is skipped when the agent cannot supply them.
"""
