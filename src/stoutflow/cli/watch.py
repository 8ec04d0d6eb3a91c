"""`stoutflow watch`."""

import signal
import threading
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from stoutflow.cli import memory, options
from stoutflow.files import kinds
lazy from stoutflow.alerts.sinks import sink_for
lazy from stoutflow.flows.times import parse_duration
lazy from stoutflow.read.options import ReadOptions
lazy from stoutflow.report.json import write_json
lazy from stoutflow.run.live.watcher import Schedule
lazy from stoutflow.run.scanner import ScanOptions
lazy from stoutflow.run.watch import WatchOptions, check_feeds
lazy from stoutflow.run.watch import watch as run_watch


def watch(
    context: Context,
    inputs: Annotated[
        list[str] | None,
        Argument(metavar="[INPUT...]", help="Logs, folders or globs to follow, or - for a pipe."),
    ] = None,
    listen: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="Take NetFlow and IPFIX; a bare port is on loopback."),
    ] = None,
    exporter: Annotated[
        list[str] | None, Option(metavar="CIDR", help="Take datagrams only from these; repeatable.")
    ] = None,
    alerts: Annotated[str, options.ALERTS] = "-",
    flows: Annotated[
        str | None, Option(metavar="FILE", help="Append the flows, as JSON Lines.")
    ] = None,
    state: options.StateFolder = None,
    keep_flows: options.KeepFlows = None,
    keep_summaries: options.KeepSummaries = None,
    keep_size: options.KeepSize = None,
    window: Annotated[
        str | None, Option(metavar="TIME", help="How far back each scan looks. Default: 7d.")
    ] = None,
    every: Annotated[str, Option(metavar="TIME", help="How often, in event time.")] = "10m",
    max_records: Annotated[
        int, Option(min=1000, metavar="N", help="Scan early when so many records wait.")
    ] = 10_000_000,
    once: Annotated[bool, Option("--once", help="Stop when the logs have been read.")] = False,
    model: options.ModelFile = None,
    allow: options.AllowFile = None,
    ioc: options.IocFile = None,
    assets: options.AssetFile = None,
    asn: options.AsnFile = None,
    lists: options.ListsFolder = None,
    names: options.ServerNames = True,
    json: Annotated[
        Path | None, Option("--json", metavar="FILE", help="On stopping, write the last scan.")
    ] = None,
    local: options.Local = None,
    zone: options.Zones = None,
    since: options.Since = None,
    until: options.Until = None,
    tz: options.TimeZone = None,
) -> None:
    """Follow logs, a piped capture or NetFlow, and alert on findings."""
    # First, so that a signal during start-up is a clean stop too.
    stop, hangup = threading.Event(), threading.Event()
    signal.signal(signal.SIGHUP, lambda *_: hangup.set())
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, lambda *_: stop.set())

    memory.share_one_arena()

    zones = options.parse_zones(context, zone, inputs, follow=True)
    reading = ReadOptions(
        local or (),
        since,
        until,
        tz,
        names=names,
        asn=asn,
        zones=zones,
        columns=context.obj.columns,
    )
    retention = options.retention(keep_flows, keep_summaries, keep_size)
    thresholds = context.obj.signals
    scanning = ScanOptions(
        reading, allow, ioc, assets, model, thresholds, state, alerts, lists, retention=retention
    )
    written = [(json, kinds.JSON_REPORT), (sink_for(alerts).path, kinds.ALERTS)]
    written.append((sink_for(flows).path if flows else None, kinds.FLOW_TABLE))
    check_feeds(inputs or (), listen, [path for path, _ in written], state)
    options.guard(
        context, written, [], asn, *scanning.list_files(), *map(Path, inputs or ()), state=state
    )
    schedule = Schedule(
        parse_duration(window) if window else None, parse_duration(every), max_records
    )
    request = WatchOptions(scanning, schedule, listen, exporter or (), flows, once, hangup)
    report, failures = run_watch(inputs or (), request, stop, options.say)
    if json and report:
        write_json(report, json)
    options.fail_on(failures)
