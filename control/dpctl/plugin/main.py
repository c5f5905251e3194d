"""Assembles the plugin's command line."""

import gc
import os
import resource
import sys
from contextlib import suppress

import click

from control.dpctl.output import error_text
from control.dpctl.plugin import health, listings, traffic
from control.dpctl.plugin.target import state_dir_option, target_options
from control.dpctl.policy.commands import policy
from dataplane.errors import DataplaneError

_NAME = "kubectl dataplane"
_OPEN_FILES = 10_000
_OBJECTS_BETWEEN_COLLECTIONS = 200_000  # since the answers are many small objects, and hold no cycles


@click.group(
    commands=[
        health.status,
        health.doctor,
        health.dump,
        listings.services,
        listings.pods,
        listings.nodes,
        listings.policies,
        policy,
        traffic.flows,
        traffic.graph,
        traffic.trace,
        traffic.capture,
        traffic.ui,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@target_options
@state_dir_option
@click.version_option(package_name="dataplane-agent")
def plugin() -> None:
    """Inspect the network of a cluster that runs dataplane-agent, on all nodes at once.

    Exits with 0 if all is well, 1 if it found a problem or a node did not answer, and 2 on wrong usage.

    \b
    Examples:
      kubectl dataplane status
      kubectl dataplane flows -n shop --denied
      kubectl dataplane ui
    """


def main() -> None:
    # Each node takes a socket or two, and macOS begins with 256 open files.
    allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(allowed, min(most, _OPEN_FILES)), most))
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        plugin(prog_name=_NAME)
    except DataplaneError as error:
        sys.exit(error_text(_NAME, error))
    except SystemExit as ended:
        if not isinstance(ended.code, int):
            raise
        # Python would wait for the threads that still ask a silent node, as after Ctrl-C.
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(ended.code)


if __name__ == "__main__":
    main()
