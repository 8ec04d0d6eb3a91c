"""`watch`: following logs, a piped capture or NetFlow, and alerting on what each scan finds."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from stoutflow.alerts.outbox import Outbox, Output
from stoutflow.alerts.sinks import sink_for
from stoutflow.errors import InputError
from stoutflow.files.inputs import expand_inputs
from stoutflow.flows.networks import parse_network_option
from stoutflow.flows.times import parse_time_zone
from stoutflow.read.discovery import is_rotated_copy
from stoutflow.run.live.loop import WatchLoop
from stoutflow.run.live.watcher import ReloadingScanner, Schedule, Watcher
from stoutflow.run.scanner import ScanOptions
from stoutflow.state.migration import open_state
from stoutflow.state.store import OnDiskFull
from stoutflow.triage.result import ScanReport
lazy from stoutflow.run.collector import Collector

_RETRY_SECONDS = 2.0


@dataclass(frozen=True)
class WatchOptions:
    scan: ScanOptions
    schedule: Schedule = field(default_factory=Schedule)
    listen: str | None = None
    exporters: Sequence[str] = ()
    flows: str | None = None
    once: bool = False
    reload_requested: threading.Event = field(default_factory=threading.Event)


def watch(
    inputs: Sequence[str], options: WatchOptions, stop: threading.Event, log: Callable[[str], None]
) -> tuple[ScanReport | None, list[str]]:
    """Run until `stop` is set. Return the last scan's report, and the failure messages."""
    reading = options.scan.reading
    parse_time_zone(reading.tz)
    destinations: dict[Output, str | None] = {"alerts": options.scan.alerts, "flows": options.flows}
    sinks = {output: sink_for(name) for output, name in destinations.items() if name}
    if [sink.name for sink in sinks.values()] == ["-", "-"]:
        raise InputError(
            "--flows - would mix with the alerts on standard output: give --alerts FILE"
        )
    scanner = ReloadingScanner(options.scan, options.reload_requested)
    with ExitStack() as stack:
        store = stack.enter_context(
            open_state(options.scan.state, _create_disk_full_handler(stop, log))
        )
        collector = None
        if options.listen:
            exporters = parse_network_option(options.exporters, "--exporter")
            collector = stack.enter_context(Collector(options.listen, exporters))
            log("Listening on {} port {}.".format(*collector.address[:2]))
        outbox = Outbox(store, sinks, log)
        if options.scan.retention:
            options.scan.retention.save(store)
        watcher = Watcher(store, outbox, scanner, options.scan, options.schedule, log)
        WatchLoop(watcher, store, outbox, reading, stop, log).run(inputs, collector, options.once)
    counts = store.manifest.counts
    log(f"Stopped. So far: {counts['read']:,} records read, {counts.get('alerts', 0):,} alerts.")
    failures = outbox.list_failures()
    if watcher.failure and not watcher.report:
        failures.append(f"nothing could be scanned: {watcher.failure}")
    elif not counts["read"] and not watcher.report:
        log("No flow records were found. Only text logs can be followed; pipe a capture to -")
    return watcher.report, failures


def _create_disk_full_handler(stop: threading.Event, log: Callable[[str], None]) -> OnDiskFull:
    """While the disk is full, block, so that no further input is read."""
    log_once = cache(log)

    def wait_for_space(error: InputError) -> None:
        if stop.is_set():
            raise error
        log_once(f"{error}; waiting for room, with the last state intact")
        stop.wait(_RETRY_SECONDS)

    return wait_for_space


def check_feeds(
    inputs: Sequence[str], listen: str | None, output_paths: list[Path | None], state: Path | None
) -> None:
    """Refuse, before any work, a watch that has no feed or would read its own output."""
    if not inputs and not listen:
        raise InputError("nothing to watch: name logs, - for a pipe, or --listen PORT")
    for name in inputs:
        if not Path(name).is_dir() and not (state and Path(name).parent.is_dir()):
            expand_inputs([name])  # with a state to resume, the log may be between two rotations
        followed = Path(name).resolve()
        for output in filter(None, [*output_paths, state]):
            is_sibling = output.resolve().parent == followed.parent
            is_rotated = is_sibling and is_rotated_copy(output.name, followed.name)
            if (
                is_rotated
                or output.resolve().is_relative_to(followed)
                or output.resolve().match(str(followed))
            ):
                raise InputError(f"{output} would be read back as part of {name}: put it elsewhere")
