"""A folder of manifests that stands in for the API server."""

from pathlib import Path

import yaml

from control.lab.objects import Manifest


class ManifestFolder:
    """A folder that holds one YAML file for each Kubernetes object."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        directory.mkdir(parents=True, exist_ok=True)

    def apply(self, *manifests: Manifest) -> None:
        for manifest in manifests:
            path = self._path_of(manifest)
            draft = path.with_name(f".{path.stem}.draft")  # an agent never reads half a file
            draft.write_text(yaml.safe_dump(manifest, sort_keys=False))
            draft.replace(path)

    def delete(self, *manifests: Manifest) -> None:
        for manifest in manifests:
            self._path_of(manifest).unlink(missing_ok=True)

    def _path_of(self, manifest: Manifest) -> Path:
        metadata = manifest["metadata"]
        parts = (manifest["kind"].lower(), metadata.get("namespace"), metadata["name"])
        return self.directory / f"{'_'.join(filter(None, parts))}.yaml"
