"""The command `dataplane-agent`."""

import logging
import sys

import click

from control.agent.head_start import begin_head_start
from control.agent.logs import configure_logging
from control.agent.options import Options, parse_options
from dataplane.errors import DataplaneError
from dataplane.problems import printable

log = logging.getLogger(__name__)


def main() -> None:
    try:
        options = parse_options(sys.argv[1:])
        configure_logging(options.log_level, options.log_format)
        _run(options)
    except click.exceptions.Exit:
        return
    except click.UsageError as error:
        print(f"dataplane-agent: {printable(error.format_message())}", file=sys.stderr)
        sys.exit(2)


def _run(options: Options) -> None:
    head_start = begin_head_start(options)
    # These take most of a second, which the compiler is using.
    from control.agent.backend_choice import NoBackendError
    from control.agent.process import run

    try:
        run(options, head_start)
    except (DataplaneError, NoBackendError) as error:
        log.error("%s", error)
        sys.exit(1)


if __name__ == "__main__":
    main()
