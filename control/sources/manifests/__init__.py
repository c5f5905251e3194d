"""Objects from a folder of YAML and JSON files."""

from control.sources.manifests.source import ManifestSource

__all__ = ["ManifestSource"]
