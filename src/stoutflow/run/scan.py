"""`scan`: from inputs, a state or both to a ranked report, and to alerts."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from stoutflow.errors import InputError
from stoutflow.execution.flows import open_flows
from stoutflow.flows.ledger import Ledger
from stoutflow.read.options import Inputs
from stoutflow.run.captures import open_packet_inputs
from stoutflow.run.scanner import Scanner, ScanOptions
from stoutflow.triage.result import ScanReport
lazy from stoutflow.alerts.outbox import Outbox
lazy from stoutflow.alerts.sinks import sink_for
lazy from stoutflow.run.details import collect_host_details, collect_stored_details
lazy from stoutflow.run.state_scanner import (
    StateScanner,
    apply_decisions,
    load_settings,
    save_settings,
)
lazy from stoutflow.state.aggregates import list_hour_spans, update_aggregates
lazy from stoutflow.state.imports import import_logs
lazy from stoutflow.state.migration import open_state, read_state, require_state
lazy from stoutflow.state.retention import apply_retention
lazy from stoutflow.state.store import StateBusyError, StateStore

NO_INPUT = "no input given: name a file, a folder, - for standard input, or --state"


def scan(inputs: Inputs | None, options: ScanOptions) -> ScanReport:
    scanner = Scanner.load(options)
    if options.state:
        return _scan_state(inputs, options.state, options, scanner)
    if inputs is None:
        raise InputError(NO_INPUT)
    reading = replace(options.reading, dropped_columns=scanner.unused_columns)
    with (
        open_packet_inputs(inputs, scanner.reads_packets) as readable_inputs,
        open_flows(readable_inputs, reading, scanner.assets) as dataset,
    ):
        report = scanner.scan(dataset, keep_rows=options.details)
        if options.details:
            report = replace(report, details=collect_host_details(dataset, report, scanner))
    if not options.alerts:
        return report
    with open_state(None) as store:
        return _deliver_alerts(report, store, options.alerts)


def _scan_state(
    inputs: Inputs | None, directory: Path, options: ScanOptions, scanner: Scanner
) -> ScanReport:
    """Without inputs and alerts, it also works beside a running `watch`."""
    if scanner.reads_packets:
        raise InputError(f"{options.model}: --state needs a model of flows, not of packets")
    reading, ledger = options.reading, Ledger()
    if inputs is None:
        require_state(directory)
    with ExitStack() as stack:
        try:
            store = stack.enter_context(open_state(directory))
        except StateBusyError:
            if inputs is not None or options.alerts:
                raise
            store = stack.enter_context(read_state(directory))
        if options.retention and store.is_writer:
            options.retention.save(store)
        if inputs is None:
            scanner = load_settings(store, scanner)
            spans = list_hour_spans(update_aggregates(store)) if store.is_writer else []
        else:
            save_settings(store, scanner)
            spans = import_logs(store, inputs, reading, ledger)
        state_scanner, is_bounded = StateScanner(store), bool(reading.since or reading.until)
        report = replace(
            state_scanner.scan(scanner, reading, ledger, spans), synthetic=options.synthetic
        )
        if store.is_writer and is_bounded:  # one run's question does not narrow the queue
            whole = state_scanner.scan(scanner, replace(reading, since=None, until=None), ledger)
            apply_decisions(whole, store, Outbox(store, {}, print), scanner)
        report = _deliver_alerts(report, store, options.alerts, None if is_bounded else scanner)
        if options.details:
            report = replace(
                report, details=collect_stored_details(store, report, scanner, reading)
            )
        if store.is_writer:
            apply_retention(store)
            store.commit()
        return report


def _deliver_alerts(
    report: ScanReport,
    store: StateStore,
    destination: str | None,
    queue_scanner: Scanner | None = None,
) -> ScanReport:
    """Call `apply_decisions`, commit the new alerts, and then send them."""
    sink, failures, notes = sink_for(destination) if destination else None, list[str](), list[str]()
    outbox = Outbox(store, {"alerts": sink} if sink else {}, failures.append, notes.append)
    report = apply_decisions(report, store, outbox, queue_scanner)
    if store.is_writer:
        store.commit()
        outbox.deliver()
        store.commit()
    if sink and sink.path and not outbox.failed_outputs:
        sink.path.touch()  # no alerts is a result too
    return replace(
        report, notes=(*report.notes, *notes), undelivered=(*failures, *outbox.list_failures())
    )
