"""What `kubectl dataplane ui` and `dpctl lab ui` share."""

from collections.abc import Sequence
from contextlib import suppress

import click

from control.dpctl.output import warn
from control.dpctl.plugin.agents import Agents, Discover

ui_port_option = click.option(
    "--port", type=click.IntRange(0, 65535), default=0, help="The port on 127.0.0.1. By default, a free one."
)


def serve_ui(discover: Discover, nodes: Sequence[str], port: int, namespace: str | None) -> None:
    """Print the page's URL, and serve it until Ctrl-C."""
    from control.dpctl.ui.answers import Answers
    from control.dpctl.ui.server import UiServer

    with (
        UiServer(port, Answers(lambda: Agents(discover, nodes)).routes()) as server,
        suppress(KeyboardInterrupt),
    ):
        click.echo(server.url(namespace))
        warn("open that URL in a browser; Ctrl-C stops serving it")
        server.serve_forever()
