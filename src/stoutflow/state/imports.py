"""Adding logs to a state. A log that it has read before is not read again."""

import hashlib
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import polars as pl
from pydantic import TypeAdapter

from stoutflow.errors import InputError
from stoutflow.execution.flows import FlowDataset
from stoutflow.files.inputs import Input, expand_inputs
from stoutflow.flows.bpf import Framing
from stoutflow.flows.ledger import Ledger
from stoutflow.flows.schema import LABELS
from stoutflow.read.formats.zeek_events import find_sibling_logs
from stoutflow.read.options import Inputs, ReadOptions, list_input_names
from stoutflow.read.reader import LogReader, ReadStatus
from stoutflow.state.aggregates import AggregateUpdate, Span, list_aggregates, list_hour_spans
from stoutflow.state.records import RAW_KINDS, RecordWriter
from stoutflow.state.store import StateStore

_FINGERPRINT_BYTES = 4096
_MAX_BUFFERED_ROWS = 800_000
_FRAMING = TypeAdapter(Framing)


def import_logs(
    store: StateStore, inputs: Inputs, options: ReadOptions, ledger: Ledger
) -> list[Span]:
    """Store and aggregate what is new. Return the times that the inputs hold, new or not."""
    items = [] if isinstance(inputs, pl.DataFrame) else expand_inputs(list_input_names(inputs))
    named = [item.path for item in items if item.path and item.named and options.names]
    listed = {item.path for item in items}
    items += (Input(path, named=False) for path in find_sibling_logs(named) if path not in listed)
    fingerprints = {item: _compute_fingerprint(item, options) for item in items}
    known = _find_known_logs(store, fingerprints)
    ledger.known_files, new_items = len(known), [item for item in items if item not in known]
    with FlowDataset(replace(options, dropped_columns=LABELS)) as dataset:
        update, first_number = AggregateUpdate(store, dataset), store.manifest.next_file
        try:
            if new_items or not items:
                reader = LogReader(dataset.options, ReadStatus(ledger))
                _store_rows(store, reader, new_items if items else inputs, update)
        except InputError as error:
            is_required = any(i.named and i.name not in ledger.ignored_files for i in new_items)
            if not known or ledger.used or is_required:
                raise
            if len(ledger.ignored_files) < len(new_items):
                ledger.warn(str(error))
        _drop_restored_files(store, first_number)
        update.apply()
        ledger.joining = dataset.ledger.joining
    if spans := list_hour_spans(update.end_hours):
        first, last = spans[0][0], spans[-1][1]
        save_reader_notes(store, ledger, first, last)
        # A log that gave a warning is read again, so that the warning is repeated too.
        if not any(item.name in text for text in ledger.warnings for item in new_items):
            store.add_logs(filter(None, map(fingerprints.get, new_items)), first, last - 1)
    return [*spans, *set(known.values())]


def save_reader_notes(store: StateStore, ledger: Ledger, first: float, last: float) -> None:
    """Store what the readers reported about the records, which the records do not show."""
    store.add_gaps(ledger.unseen, first, last)
    store.settings["framing"] = _FRAMING.dump_json(load_framing(store) | ledger.framing).decode()


def load_framing(store: StateStore) -> Framing:
    return _FRAMING.validate_json(store.settings.get("framing", "{}"))


def _store_rows(
    store: StateStore, reader: LogReader, inputs: Inputs | list[Input], update: AggregateUpdate
) -> None:
    writer = RecordWriter(store)
    for batch in reader.read_inputs(inputs):
        writer.add(batch)
        update.add(batch)
        if writer.buffered_row_count >= _MAX_BUFFERED_ROWS:
            writer.write()
            store.flush()
    writer.write()
    store.flush()


def _find_known_logs(store: StateStore, fingerprints: dict[Input, str | None]) -> dict[Input, Span]:
    """A log that overlaps a damaged file is not known, so that giving it restores the file."""
    spans = {
        item: span for item, value in fingerprints.items() if (span := store.get_log_span(value))
    }
    first = min((span[0] for span in spans.values()), default=float("inf"))
    last = max((span[1] for span in spans.values()), default=0)
    sealed = (file for a in list_aggregates(store) if a.is_sealed for file in a.files.values())
    files = (
        f for f in (*store.list_files(*RAW_KINDS), *sealed) if f.end >= first and f.first <= last
    )
    damaged = [file for file in files if not store.verify_file(file)]
    return {
        item: (start, end)
        for item, (start, end) in spans.items()
        if not any(file.end >= start and file.first <= end for file in damaged)
    }


def _drop_restored_files(store: StateStore, first_number: int) -> None:
    """Drop each damaged file whose time has just received at least as many rows as it held."""
    row_counts = Counter[tuple[str, int]]()
    for file in store.list_files(*RAW_KINDS):
        row_counts[file.kind, file.hour] += file.rows * (file.number >= first_number)
    for file in store.list_files(*RAW_KINDS):
        if row_counts[file.kind, file.hour] >= file.rows and not store.verify_file(file):
            store.remove_file(file)
    for aggregate in list_aggregates(store):
        new_count = sum(
            count for (_, hour), count in row_counts.items() if hour // 24 == aggregate.day
        )
        if (
            aggregate.is_sealed
            and new_count >= aggregate.summary.weight > 0
            and not aggregate.verify()
        ):
            aggregate.remove()


def _compute_fingerprint(item: Input, options: ReadOptions) -> str | None:
    """Hash the file and the options that decide what is read from it. A pipe has none."""
    with suppress(OSError):
        if item.path and item.size:
            with item.path.open("rb") as file:
                head = file.read(_FINGERPRINT_BYTES)
            facts: tuple[object, ...] = (
                item.size,
                item.path.stat().st_mtime_ns,
                options.tz,
                options.names,
            )
            facts += (
                *sorted(options.columns.items()),
                *filter(None, [options.get_zone(item.path)]),
            )
            return hashlib.sha256(
                repr((facts, options.get_time_bounds(), head)).encode()
            ).hexdigest()
    return None
