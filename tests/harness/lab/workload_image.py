"""An image for the lab's pods, made of this machine's static programs, since there is no registry."""

import hashlib
import io
import json
import tarfile
from collections.abc import Mapping
from pathlib import Path

from tests.harness.lab import binaries

WORKLOAD_IMAGE = "localhost/lab-workload:1"
PROGRAMS = ("busybox", "coredns")


def write_workload_image(archive: Path) -> None:
    """Write the image. By default it only sleeps, so it also serves as the pods' sandbox."""
    layer = _tar({f"bin/{name}": binaries.require(name).read_bytes() for name in PROGRAMS})
    config = {
        "architecture": binaries.go_architecture(),
        "os": "linux",
        "config": {"Env": ["PATH=/bin"], "Cmd": ["busybox", "sleep", "86400"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [WORKLOAD_IMAGE], "Layers": ["layer.tar"]}]
    files = {"config.json": json.dumps(config).encode(), "manifest.json": json.dumps(manifest).encode()}
    archive.write_bytes(_tar({**files, "layer.tar": layer}))


def _tar(files: Mapping[str, bytes]) -> bytes:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as tar:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755
            tar.addfile(entry, io.BytesIO(content))
    return packed.getvalue()
