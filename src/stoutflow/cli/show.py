"""`stoutflow show`."""

from typing import Annotated

from typer import Context, Option

from stoutflow.cli import options
lazy from stoutflow.report.show_output import print_show, write_show_html, write_show_json
lazy from stoutflow.run.show import ShowOptions
lazy from stoutflow.run.show import show as run_show


def show(
    context: Context,
    inputs: options.InputsOrState = None,
    host: Annotated[
        list[str] | None, Option(metavar="IP", help="All that this address or network did.")
    ] = None,
    peer: Annotated[
        list[str] | None,
        Option(metavar="PEER", help="The address, network or name at the other end."),
    ] = None,
    port: Annotated[
        list[str] | None, Option(metavar="N", help="The server's port: 443, udp/53, 8000-8080.")
    ] = None,
    flows: Annotated[bool, Option("--flows", help="List each conversation's flows.")] = False,
    top: Annotated[
        int, Option(min=1, metavar="N", help="How many conversations, and flows of each, to list.")
    ] = 20,
    state: options.StateFolder = None,
    assets: options.AssetFile = None,
    asn: options.AsnFile = None,
    names: options.ServerNames = True,
    json: options.JsonFile = None,
    html: options.HtmlFile = None,
    local: options.Local = None,
    zone: options.Zones = None,
    since: options.Since = None,
    until: options.Until = None,
    tz: options.TimeZone = None,
) -> None:
    """List what a host did, or who contacted a server or port."""
    options.guard(context, options.reports(json, html), inputs or [], assets, asn, state=state)
    zones = options.parse_zones(context, zone, inputs)
    with options.reading(
        context, local, since, until, tz, names=names, asn=asn, zones=zones
    ) as how:
        request = ShowOptions(
            how, host, peer, port, top, bool(flows or json or html), assets, state
        )
        report = run_show(inputs or None, request)
    if json:
        write_show_json(report, json)
    if html:
        write_show_html(report, html)
    print_show(report, options.console(json, html), flows)
