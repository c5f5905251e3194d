"""The command `dataplane-agent`."""

import gc
import logging
import resource
import sys

import click

from control.agent import lean_imports  # noqa: F401
from control.agent.allocator import use_one_heap
from control.agent.http.ports import ServedPorts
from control.agent.startup.inputs import open_inputs
from control.agent.startup.logs import configure_logging
from control.agent.startup.options import Options, parse_options
from control.agent.startup.precompile import start_precompile
from dataplane.errors import DataplaneError
from dataplane.problems import printable

log = logging.getLogger(__name__)

# Most objects made at the start stay. At Python's default, collections take a sixth of the start.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def main() -> None:
    use_one_heap()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)  # runtimes give as few as 1,024 to start with
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    try:
        options = parse_options(sys.argv[1:])
        configure_logging(options.log_level, options.log_format)
        ports = ServedPorts(options)
        try:
            _run(options, ports)
        finally:
            ports.finish()
    except click.exceptions.Exit:
        return
    except click.UsageError as error:
        print(f"dataplane-agent: {printable(error.format_message())}", file=sys.stderr)
        sys.exit(2)
    except DataplaneError as error:
        log.error("%s", error)
        sys.exit(1)


def _run(options: Options, ports: ServedPorts) -> None:
    if options.pod_dir:
        ports.stand_by()  # first: after a hand-over, this process may be the only one that holds them
    inputs = open_inputs(options)
    precompile = start_precompile(options)
    # Importing these takes half a second, so it happens while the compiler runs.
    from control.agent.backend_choice import NoBackendError
    from control.agent.startup.process import run

    try:
        run(options, inputs, precompile, ports)
    except NoBackendError as error:
        raise DataplaneError(str(error)) from None


if __name__ == "__main__":
    main()
