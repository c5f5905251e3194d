"""The DaemonSet's init container, which does the two things that need more privileges than the agent has."""

import logging
from collections.abc import Iterable
from pathlib import Path

import click

from control.defaults import KUBELET_SERVER_FILE
from control.sources.documents import BrokenFileError, yaml_documents
from dataplane.ebpf.load import bpffs
from dataplane.errors import DataplaneError
from dataplane.limits import Limits

log = logging.getLogger(__name__)


def kubelet_server(host_root: Path, kubeconfigs: Iterable[Path]) -> str | None:
    """The server of the first kubeconfig that names one."""
    for path in kubeconfigs:
        try:
            server = _server_in((host_root / path.relative_to(path.anchor)).read_bytes())
        except FileNotFoundError:
            continue
        except OSError as error:
            log.warning("cannot read %s: %s", path, error.strerror)
        except (BrokenFileError, LookupError, TypeError):  # their messages may quote the kubelet's key
            log.warning("%s is not a kubeconfig whose current context names a server", path)
        else:
            log.info("%s names the API server %s", path, server)
            return server
    return None


def _server_in(kubeconfig: bytes) -> str:
    documents = list(yaml_documents(kubeconfig, Limits(), keys_may_repeat=True))
    config = documents[0].value
    contexts = {entry["name"]: entry["context"] for entry in config["contexts"]}
    clusters = {entry["name"]: entry["cluster"] for entry in config["clusters"]}
    return str(clusters[contexts[config["current-context"]]["cluster"]]["server"])


@click.command()
@click.option("--host-root", type=Path, required=True, help="Where the node's files are mounted.")
@click.option("--pod-dir", type=Path, required=True, help="As given to the agent.")
@click.argument("kubeconfigs", type=Path, nargs=-1)
def main(host_root: Path, pod_dir: Path, kubeconfigs: tuple[Path, ...]) -> None:
    """Mount a BPF file system if the node has none, and tell the agent which API server the kubelet uses."""
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    try:
        bpffs.provide_for_node()
    except DataplaneError as error:  # the agent can fall back
        log.warning("%s", error)
    if server := kubelet_server(host_root, kubeconfigs):
        (pod_dir / KUBELET_SERVER_FILE).write_text(server)
    else:
        log.info("found no kubeconfig of the kubelet's; the agent will try the Service `kubernetes`")


if __name__ == "__main__":
    main()
