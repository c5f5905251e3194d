"""The options that say which cluster, nodes and namespace a command of the plugin is about."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from control.defaults import STATE_DIRS_VARIABLE
from control.dpctl.output import Record, all_of, warn
from control.dpctl.parameters import Duration, Name
from control.dpctl.plugin.agents import Agents, Discover
from control.dpctl.plugin.local import local_agents

if TYPE_CHECKING:
    from control.dpctl.plugin.api_server import ApiServer

AGENT_NAMESPACE = "kube-system"
TIMEOUT_SECONDS = 20.0


@dataclass
class Target:
    """The values of those options. As with kubectl, they may stand before or after the command."""

    kubeconfig: Path | None = None
    context: str | None = None
    state_dirs: tuple[Path, ...] = ()
    agent_namespace: str = AGENT_NAMESPACE
    timeout: float = TIMEOUT_SECONDS
    nodes: tuple[str, ...] = ()
    given_namespace: str | None = None
    all_namespaces: bool = False

    @property
    def namespace(self) -> str | None:
        return None if self.all_namespaces else self.given_namespace

    @cached_property
    def discover(self) -> Discover:
        if self.state_dirs:
            if self.kubeconfig or self.context:
                raise click.UsageError("--state-dir asks agents on this machine, so it takes no cluster")
            return lambda: local_agents(self.state_dirs, self.timeout)
        from control.dpctl.plugin.agent_pods import AgentPods

        pods = AgentPods(self._server, self.agent_namespace, self.timeout)
        click.get_current_context().call_on_close(pods.close)
        return pods.discover

    @cached_property
    def _server(self) -> "ApiServer":
        from control.dpctl.plugin.api_server import ApiServer

        return ApiServer(self.kubeconfig, self.context, self.timeout)

    def read_object(self, path: str) -> Record | None:
        """The API server's object at a path. It is None if that is missing, forbidden, or not to be asked."""
        return None if self.state_dirs else self._server.read_object(path)

    @contextmanager
    def agents(self) -> Iterator[Agents]:
        """Give the agents. Afterwards, name those that did not answer, and then exit with 1."""
        agents = Agents(self.discover, self.nodes, shows_progress=sys.stderr.isatty())
        yield agents
        for complaint in agents.complaints():
            warn(complaint)
        if agents.missing:
            sys.exit(1)


pass_target = click.make_pass_decorator(Target, ensure=True)


def _option(*names: str, **settings: Any) -> Callable[[Any], Any]:
    def store(context: click.Context, parameter: click.Parameter, value: Any) -> None:
        target, field = context.ensure_object(Target), str(parameter.name)
        if value:
            setattr(target, field, getattr(target, field) + value if isinstance(value, tuple) else value)

    return click.option(*names, callback=store, expose_value=False, **settings)


_PATH = click.Path(readable=False, path_type=Path)

target_options = all_of(
    _option("-n", "--namespace", "given_namespace", type=Name(), help="Only what concerns this namespace."),
    _option("-A", "--all-namespaces", is_flag=True, help="All namespaces, which is the default."),
    _option("--node", "nodes", type=Name(), multiple=True, help="Ask only this node. Repeatable."),
    _option("--kubeconfig", type=_PATH, help="The kubeconfig. By default, kubectl's."),
    _option("--context", metavar="NAME", help="The kubeconfig's context. By default, the current one."),
    _option("--agent-namespace", type=Name(), help=f"Where the agents run. By default, {AGENT_NAMESPACE}."),
    _option(
        "--request-timeout",
        "timeout",
        type=Duration(),
        help=f"How long a node may be silent. By default, {TIMEOUT_SECONDS:g}s.",
    ),
)
state_dir_option = _option(
    "--state-dir",
    "state_dirs",
    type=_PATH,
    multiple=True,
    envvar=STATE_DIRS_VARIABLE,
    help="Ask the agent on this machine that has this state folder, in place of a cluster. Repeatable.",
)
