"""The command line of `kubectl dataplane policy`."""

import click

from control.dpctl.graph.merge import timestamp
from control.dpctl.output import output_option, print_json, print_records, warn
from control.dpctl.parameters import Since
from control.dpctl.plugin.target import Target, pass_target, target_options
from control.dpctl.policy.impact import HEADER, denials_of, table_rows
from control.graph_edges import NodeGraph
from dataplane.problems import some_of

_since_option = click.option(
    "--since", type=Since(), default="24h", show_default=True, help="Only traffic since then."
)


@click.group(short_help="Suggest policies, and show what audited ones would deny.")
@target_options
def policy() -> None:
    """Take a namespace to default-deny without cutting anything off.

    \b
    Examples:
      kubectl dataplane policy suggest -n shop >shop.yaml
      kubectl apply -f shop.yaml
      kubectl dataplane policy impact -n shop
      kubectl annotate -f shop.yaml dataplane-agent/mode-
    """


@policy.command(short_help="Write policies that allow what was seen.")
@_since_option
@target_options
@pass_target
def suggest(target: Target, since: float) -> None:
    """Write policies that allow what the service map has seen in a namespace, and deny the rest.

    They are under audit, so applying them changes no verdict. A comment says what they rest on.

    \b
    Examples:
      kubectl dataplane policy suggest -n shop >shop.yaml
      kubectl dataplane policy suggest -n shop --since 2h | kubectl apply -f -
    """
    from control.dpctl.policy.suggest import suggest

    if not target.namespace:
        raise click.UsageError("name the namespace with --namespace")
    with target.agents() as agents:
        click.echo(suggest(agents, target.read_object, target.namespace, since), nl=False)


@policy.command(short_help="Show what the policies under audit would deny.")
@_since_option
@output_option
@target_options
@pass_target
def impact(target: Target, since: float, output: str) -> None:
    """Show the connections that the policies under audit would deny, by workload and port.

    A connection that a later change of those policies allows is no longer listed.

    \b
    Examples:
      kubectl dataplane policy impact -n shop
      kubectl dataplane policy impact -o json | jq -e '.denials == []'
    """
    with target.agents() as agents:
        graphs = agents.each(lambda agent: agent.ask("policy-impact", NodeGraph, since=since)).values()
        denials = denials_of(graphs, target.namespace)
        begin = timestamp(min(each.since for each in graphs)) if graphs else None
        if lossy := [each.node for each in graphs if each.uncounted]:
            warn(f"the netlink backend of {some_of(lossy)} has missed some connections")
        if output == "json":
            print_json({"since": begin, "denials": denials, "missingNodes": sorted(agents.missing)})
            return
        print_records(denials, output, HEADER, table_rows)
        if begin and not denials:
            warn("no connection has been seen that a policy under audit would deny")
