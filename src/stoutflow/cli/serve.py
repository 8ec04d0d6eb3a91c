"""`stoutflow serve`."""

from contextlib import ExitStack
from typing import Annotated

from typer import Context, Option

from stoutflow.cli import options
lazy from stoutflow.run.scanner import ScanOptions
lazy from stoutflow.run.serve import open_review
lazy from stoutflow.web.server import listening

Port = Annotated[
    int, Option(min=0, max=65535, metavar="N", help="The port on 127.0.0.1. Default: a free one.")
]


def serve(
    context: Context,
    inputs: options.InputsOrState = None,
    state: options.StateFolder = None,
    port: Port = 0,
    origin: Annotated[
        str | None,
        Option(metavar="URL", help="The address of a TLS proxy in front: https://triage.example."),
    ] = None,
    model: options.ModelFile = None,
    allow: options.AllowFile = None,
    ioc: options.IocFile = None,
    assets: options.AssetFile = None,
    asn: options.AsnFile = None,
    lists: options.ListsFolder = None,
    names: options.ServerNames = True,
    local: options.Local = None,
    zone: options.Zones = None,
    since: options.Since = None,
    until: options.Until = None,
    tz: options.TimeZone = None,
) -> None:
    """Open a web page on which to look into findings and decide."""
    zones = options.parse_zones(context, zone, inputs)
    with listening(port, origin) as server, ExitStack() as stack:
        with options.reading(
            context, local, since, until, tz, names=names, asn=asn, zones=zones
        ) as how:
            request = ScanOptions(
                how, allow, ioc, assets, model, context.obj.signals, state, lists=lists
            )
            review = stack.enter_context(open_review(inputs or None, request, options.say))
        server.run(review)
