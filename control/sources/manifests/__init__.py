"""Reads objects from a folder of YAML and JSON files. `source` drives these steps:

`notifier` and `folder` find the files that changed, `parsing` reads each, `file_index` picks the definition
of each object that is in force, and `controller` makes the EndpointSlices that a cluster would.
"""
