"""What the tests of a lost or full state folder share."""

from contextlib import contextmanager, suppress

from tests.harness.world import PORT

HOST_PORT = 8000
MAPPING = {"hostPort": HOST_PORT, "containerPort": PORT}
RUNTIME_CONFIG = {"portMappings": [MAPPING], "bandwidth": {"ingressRate": 80_000_000}}
OTHER_CIDRS = ["10.244.9.0/24", "fd00:10:244:9::/64"]


def described(pod):
    manifest = pod.manifest()
    manifest["spec"]["containers"][0]["ports"] = [MAPPING]
    return manifest


@contextmanager
def full(folder):
    filler = folder / "filler"
    with suppress(OSError):
        filler.write_bytes(bytes(1 << 20))
    yield
    filler.unlink()
