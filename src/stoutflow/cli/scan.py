"""`stoutflow scan`."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option

from stoutflow.cli import memory, options
from stoutflow.files import kinds
lazy from stoutflow.alerts.sinks import sink_for
lazy from stoutflow.report.html import write_html
lazy from stoutflow.report.json import write_json
lazy from stoutflow.report.terminal import print_report
lazy from stoutflow.run.scan import scan as run_scan
lazy from stoutflow.run.scanner import ScanOptions
lazy from stoutflow.triage.result import ScanReport


def scan(
    context: Context,
    inputs: options.InputsOrState = None,
    model: options.ModelFile = None,
    allow: options.AllowFile = None,
    ioc: options.IocFile = None,
    assets: options.AssetFile = None,
    asn: options.AsnFile = None,
    lists: options.ListsFolder = None,
    names: options.ServerNames = True,
    top: Annotated[int, Option(min=1, metavar="N", help="How many hosts to print.")] = 10,
    json: options.JsonFile = None,
    html: options.HtmlFile = None,
    alerts: Annotated[str | None, options.ALERTS] = None,
    state: options.StateFolder = None,
    keep_flows: options.KeepFlows = None,
    keep_summaries: options.KeepSummaries = None,
    keep_size: options.KeepSize = None,
    local: options.Local = None,
    zone: options.Zones = None,
    since: options.Since = None,
    until: options.Until = None,
    tz: options.TimeZone = None,
    cluster: options.Cluster = None,
) -> None:
    """Rank local hosts by signs of compromise, with reasons."""
    memory.reuse_freed_memory()
    memory.share_one_arena()
    sink, thresholds = sink_for(alerts) if alerts else None, context.obj.signals
    written = [*options.reports(json, html), (sink.path if sink else None, kinds.ALERTS)]
    options.guard(context, written, inputs or [], allow, model, ioc, assets, asn, state=state)
    zones = options.parse_zones(context, zone, inputs)
    with options.reading(
        context, local, since, until, tz, names=names, asn=asn, zones=zones, cluster=cluster
    ) as how:
        request = ScanOptions(
            how,
            allow,
            ioc,
            assets,
            model,
            thresholds,
            state,
            alerts,
            lists,
            bool(html),
            options.retention(keep_flows, keep_summaries, keep_size),
        )
        report = run_scan(inputs or None, request)
    publish(report, json, html, top, stdout_taken=sink is not None and sink.name == "-")
    options.fail_on(report.undelivered)


def publish(
    report: ScanReport,
    json: Path | None,
    html: Path | None,
    top: int = 10,
    stdout_taken: bool = False,
) -> None:
    if json:
        write_json(report, json)
    if html:
        write_html(report, html)
    print_report(
        report, options.console(json, html, Path("/dev/stdout") if stdout_taken else None), top
    )
