"""`dpctl dump`."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import click

from control.dpctl.doctor.command import cni_conf_dir_option
from control.dpctl.output import output_option, print_json
from dataplane.errors import DataplaneError, require_root
from dataplane.problems import printable


@click.command(short_help="Write one archive for a bug report.")
@click.argument("file", required=False)
@cni_conf_dir_option
@output_option
@click.pass_obj
def dump(state_dir: Path, file: str | None, cni_conf_dir: Path | None, output: str) -> None:
    """Write this node's network state to FILE, a new .tar.gz, for a bug report.

    It holds addresses and the names of pods and Services, but no credentials. `-` is standard output.

    \b
    Examples:
      dpctl dump
      kubectl -n kube-system exec AGENT_POD -- dpctl dump - > node.tar.gz
    """
    from control.dpctl.doctor.archive import write_archive
    from control.dpctl.doctor.context import admit

    if file == "-" and (sys.stdout.isatty() or output == "json"):
        raise click.UsageError("`-` writes the archive to standard output: redirect that, and leave out -o")
    require_root("examine the node")
    patient = admit(state_dir, cni_conf_dir)
    name = file or time.strftime("dataplane-dump-%Y%m%dT%H%M%SZ.tar.gz", time.gmtime())
    try:
        with _created(name) as opened:
            unread = write_archive(opened, patient)
    except FileExistsError:
        raise DataplaneError(f"{name} exists already: name another file") from None
    except OSError as error:
        raise DataplaneError(f"cannot write {name}: {error.strerror}") from None
    if output == "json":
        print_json({"file": name, "unread": unread})
        return
    if unread:
        click.echo(printable(f"Could not read {', '.join(unread)}; unread.json says why."), err=True)
    if name != "-":
        click.echo(printable(f"Wrote {name}"))


@contextmanager
def _created(name: str) -> Iterator[BinaryIO]:
    """Never over another file or through a symbolic link, and never left half written."""
    if name == "-":
        yield sys.stdout.buffer
        return
    descriptor = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with os.fdopen(descriptor, "wb") as opened:
            yield opened
    except BaseException:
        Path(name).unlink()
        raise
