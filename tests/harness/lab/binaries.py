"""Kubernetes' own programs, for tests and benchmarks. Run this module to install the missing ones.

Its arguments name programs to install besides the usual ones.
"""

import hashlib
import platform
import shutil
import subprocess
import sys
import urllib.request
from collections.abc import Sequence
from http.client import HTTPException
from pathlib import Path

from dataplane.errors import DataplaneError
from tests.harness.checkout import CHECKOUT

VERSION = "1.34.3"
REQUIRED = ("kube-apiserver", "kube-controller-manager", "kube-proxy", "kubectl")
TOOLS = CHECKOUT / ".tools"

_RELEASE = f"https://dl.k8s.io/release/v{VERSION}/bin/linux"
_GO_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_CONDA_PACKAGES = {
    "kube-apiserver": f"kubernetes-server={VERSION}",
    "kube-controller-manager": f"kubernetes-server={VERSION}",
    "kube-proxy": f"kubernetes-node={VERSION}",
    "kube-scheduler": f"kubernetes-server={VERSION}",
    "kubelet": f"kubernetes-node={VERSION}",
    "kubectl": f"kubernetes-client={VERSION}",
    "cnitool": "cni",
    "coredns": "coredns",
    "helm": "kubernetes-helm",
}
_NOT_RELEASED = ("cnitool", "coredns", "helm")  # by Kubernetes


def find(name: str) -> Path | None:
    found = shutil.which(name) or shutil.which(name, path=TOOLS / "bin")
    return Path(found) if found else None


def require(name: str) -> Path:
    if (path := find(name)) is None:
        raise DataplaneError(f"{name} is not installed; `make test` or `make test-cluster` installs it")
    return path


def go_architecture() -> str:
    return _GO_ARCHITECTURES.get(platform.machine(), platform.machine())


def install_missing(release: str = _RELEASE, more: Sequence[str] = ()) -> None:
    missing = [name for name in (*REQUIRED, *more) if not find(name)]
    if not missing:
        return
    (TOOLS / "bin").mkdir(parents=True, exist_ok=True)
    if conda := shutil.which("micromamba") or shutil.which("conda"):
        _install_from_conda(conda, [name for name in _CONDA_PACKAGES if not find(name)])
        return
    for name in missing:
        if name in _NOT_RELEASED:
            print(f"Some tests need {name}: put it on PATH, or install micromamba.", file=sys.stderr)
        else:
            _download(f"{release}/{go_architecture()}/{name}", TOOLS / "bin" / name)


def _install_from_conda(conda: str, names: Sequence[str]) -> None:
    prefix = TOOLS / "conda"
    packages = sorted({_CONDA_PACKAGES[name] for name in names})
    print(f"Installing {', '.join(packages)} from conda-forge into {prefix}", flush=True)
    verb = "install" if (prefix / "conda-meta").is_dir() else "create"
    options = ["--yes", "--quiet", "--prefix", str(prefix), "--override-channels", "--channel", "conda-forge"]
    if subprocess.run([conda, verb, *options, *packages], check=False).returncode != 0:
        raise DataplaneError(f"{conda} failed; put {', '.join(REQUIRED)} {VERSION} on PATH instead")
    for name in names:
        link = TOOLS / "bin" / name
        link.unlink(missing_ok=True)
        link.symlink_to(Path("../conda/bin") / name)


def _download(url: str, target: Path) -> None:
    print(f"Downloading {url}", flush=True)
    published = _fetch(f"{url}.sha256").split()[:1]
    program = _fetch(url)
    if published != [hashlib.sha256(program).hexdigest().encode()]:
        raise DataplaneError(f"{url} does not match its published checksum")
    # Only a whole file may get the name that `find` looks for.
    partial = target.with_suffix(".partial")
    partial.write_bytes(program)
    partial.chmod(0o755)
    partial.replace(target)


def _fetch(url: str) -> bytes:
    try:
        with urllib.request.urlopen(url, timeout=60) as response:
            return bytes(response.read())
    except (OSError, HTTPException) as error:
        raise DataplaneError(f"cannot download {url}: {error}") from None


if __name__ == "__main__":
    try:
        install_missing(more=sys.argv[1:])
    except DataplaneError as error:
        sys.exit(str(error))
