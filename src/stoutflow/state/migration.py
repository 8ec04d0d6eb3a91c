"""Opening a state of any released format. Formats 1 and 2 are converted to the current one.

The old files stay unchanged until the transaction that lists the new ones is committed.
"""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import polars as pl

from stoutflow.errors import InputError
from stoutflow.execution.flows import create_empty_aggregate
from stoutflow.flows.aggregates import GroupedRows, HourlyAggregate
from stoutflow.flows.encoding import encode_text
from stoutflow.flows.hostnames import HOSTNAME_SCHEMA
from stoutflow.flows.ledger import CoverageGap
from stoutflow.flows.schema import conform_to_schema
from stoutflow.read.logs import Batch
from stoutflow.state.aggregates import AggregateWriter, update_aggregates
from stoutflow.state.records import RecordWriter
from stoutflow.state.store import (
    DATABASE_NAME,
    FORMAT_1_NAME,
    FORMAT_VERSION,
    CorruptStateError,
    OnDiskFull,
    StateStore,
    StoredFinding,
    is_state_directory,
    open_reader,
    open_writer,
)
lazy from stoutflow.state.documents import decompress_document
lazy from stoutflow.state.manifest import read_format_1

_ENDPOINT_NAMES = {"client": "src_ip", "server": "dst_ip"}
_EVENT_NAMES = _ENDPOINT_NAMES | {"client_port": "src_port", "server_port": "dst_port"}
_EVENT_NAMES |= {"time": "start", "given": "name_source"}
# Coverage gaps that the analysis derives again. The others came from the readers.
_DERIVED_GAPS = (
    *("too little data", "few hosts", "too short a time", "no flow log", "no names", "samples"),
    *("one direction", "stray times", "no local end", "flood"),
)
# What the summaries of format 2 did not record.
_ASSUMED_ATTRIBUTES: dict[str, object] = {
    "logged": True,
    "single_packet": False,
    "purpose": "attempt",
}
_ASSUMED_ATTRIBUTES |= dict.fromkeys(("answer_bytes", "longest", "packets", "reply_packets"), 0)
_ASSUMED_ATTRIBUTES |= dict.fromkeys(("visibility", "result"), "answered")
_MAX_BUFFERED_ROWS = 1_000_000


@contextmanager
def open_state(
    directory: Path | None, on_disk_full: OnDiskFull | None = None
) -> Iterator[StateStore]:
    """Open the state for this process alone to write. None gives a temporary one."""
    with open_writer(directory, on_disk_full) as store:
        if store.format_version == 2 and "manifest" in store.settings:
            _migrate_format_2(store)
        elif (store.directory / FORMAT_1_NAME).exists() and "manifest" not in store.settings:
            _migrate_format_1(store)
        if store.format_version < FORMAT_VERSION:
            store.commit()
        (store.directory / FORMAT_1_NAME).unlink(missing_ok=True)
        yield store


@contextmanager
def read_state(directory: Path) -> Iterator[StateStore]:
    """Open a snapshot that stays whole while a writer continues."""
    require_state(directory)
    if (directory / DATABASE_NAME).exists():
        with open_reader(directory) as store:
            if store.format_version == FORMAT_VERSION:
                yield store
                return
    with open_state(directory) as store:
        update_aggregates(store)
        store.commit()
    with open_reader(directory) as store:
        yield store


def require_state(directory: Path) -> None:
    if not is_state_directory(directory):
        raise InputError(
            f"{directory} holds no state: fill it with `stoutflow scan LOGS --state DIR`"
        )


def _migrate_format_1(store: StateStore) -> None:
    """Format 1 was a JSON file, one window of records, and tables of names and servers."""
    old, store.manifest = read_format_1(store.directory / FORMAT_1_NAME)
    for name in old.unwritten:
        store.read_table(name)
    _import_batches(store, (Batch("records", store.read_table(s.file)) for s in old.segments))
    names = [store.read_table(name) for name in filter(None, [old.names, *old.new_names])]
    servers = [store.read_table(old.history)] if old.history else []
    _add_sealed_aggregate(store, [], [*map(_convert_names, names), *map(_convert_servers, servers)])


def _migrate_format_2(store: StateStore) -> None:
    """Format 2 had records by the hour of their end, and summaries and findings for each day."""
    files = store.query("SELECT kind, name FROM files")
    # Before this time the summaries are all that is left. From then on, they are rebuilt.
    expired_until = float(store.settings.get("retired", "-inf"))

    def read_tables(*kinds: str) -> Iterator[pl.DataFrame]:
        for kind, name in files:
            try:
                yield from [store.read_table(name)] if kind in kinds else []
            except CorruptStateError:
                why = f"The state's file {name} was damaged when the state was converted."
                store.add_gaps([CoverageGap("damaged state file", why)], -math.inf, math.inf)
                store.forget_logs(-math.inf, math.inf)

    _import_batches(store, (Batch("records", rows) for rows in read_tables("flows")))
    _import_batches(store, map(_convert_events, read_tables("names")))
    _import_batches(
        store, (Batch("mac_observations", t) for t in read_tables("leases", "sightings"))
    )
    for rows in read_tables("contacts"):
        hours = rows.with_row_index().explode("time", "count", "src_port")
        _add_sealed_aggregate(store, [hours.filter(pl.col("time") < expired_until)], [])
    for rows in read_tables("named"):
        _add_sealed_aggregate(
            store, [], [_convert_names(rows.filter(pl.col("first") < expired_until))]
        )
    earlier = [
        *map(_convert_names, read_tables("earlier")),
        *map(_convert_servers, read_tables("servers")),
    ]
    _add_sealed_aggregate(store, [], earlier)
    _migrate_findings(store)


def _migrate_findings(store: StateStore) -> None:
    for start, end, text in store.query("SELECT start, end, account FROM windows ORDER BY start"):
        account = json.loads(text)
        gaps = (CoverageGap(**gap) for gap in account["limits"] if gap["kind"] not in _DERIVED_GAPS)
        store.add_gaps(gaps, start, end)
        store.settings["framing"] = json.dumps(account["framing"])
        period, findings = (account["period"]["start"], account["period"]["end"]), []
        query = "SELECT id, score, first, finding FROM findings WHERE window = ?"
        for identity, score, first, document in store.query(query, start):
            finding = json.loads(decompress_document(document))
            times = (first, finding["last_seen"], *period)
            findings.append(
                StoredFinding(identity, finding["signal"], score, *times, "0.1.0", document)
            )
        store.replace_findings(findings, math.inf, math.inf)


def _import_batches(store: StateStore, batches: Iterator[Batch]) -> None:
    writer = RecordWriter(store)
    for table, rows in batches:
        writer.add(Batch(table, rows.with_columns(source=0)))
        if writer.buffered_row_count > _MAX_BUFFERED_ROWS:
            writer.write()
            store.flush()
    writer.write()


def _convert_events(rows: pl.DataFrame) -> Batch:
    answers = pl.col("answers").list.join(",")
    return Batch(
        "events", rows.rename(_EVENT_NAMES).with_columns(pl.when(answers != "").then(answers))
    )


def _convert_names(rows: pl.DataFrame) -> pl.DataFrame:
    """These tables did not say whether a name came from DNS."""
    return rows.rename(_ENDPOINT_NAMES).with_columns(is_answer=pl.col("dst_ip").is_not_null())


def _convert_servers(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.select("dst_ip", is_answer=False, count=1, first="since", last="until")


def _add_sealed_aggregate(
    store: StateStore, contacts: list[pl.DataFrame], names: list[pl.DataFrame]
) -> None:
    """`contacts` have a row for each hour of a visit, with the `count` of its flows."""
    empty, hour = create_empty_aggregate(), (pl.col("first") // 3600).cast(pl.Int32)
    conversations, lookups = [empty.conversations.groups], [empty.lookups.groups]
    for rows in contacts:
        is_last = pl.col("index").is_last_distinct()
        # Each hour gets a share of the visit's bytes, and the last hour gets the remainder.
        shares = pl.col("sent", "received").fill_null(0) * pl.col("count") // pl.col("flows")
        remainders = pl.col("sent", "received").fill_null(0) - shares.sum().over("index")
        rows = rows.with_columns(
            shares + remainders * is_last,
            name=pl.coalesce("name", "site"),
            first="time",
            last=pl.when(is_last).then("last").otherwise("time"),
            end=pl.when(is_last).then("end").otherwise("time"),
            minutes=pl.lit(2, pl.UInt64) ** (pl.col("time") // 60 % 60).cast(pl.UInt32),
            name_source=pl.when("claimed").then(pl.lit("name")),
            protocol=pl.when("claimed").then(pl.lit("tls")),
            failed=pl.col("failures") >= pl.col("flows"),
            last_input="time",
            **{name: pl.lit(value) for name, value in _ASSUMED_ATTRIBUTES.items()},
        ).with_columns(hour=hour)
        for tables, is_lookup in ((conversations, False), (lookups, True)):
            selected = rows.filter((pl.col("side") == "lookups") == is_lookup)
            tables.append(conform_to_schema(encode_text(selected), tables[0].schema))
    hostnames = (conform_to_schema(rows, HOSTNAME_SCHEMA).with_columns(hour=hour) for rows in names)
    writer = AggregateWriter(store, "sealed")
    flow_rows, lookup_rows = (GroupedRows(pl.concat(t), None) for t in (conversations, lookups))
    name_rows = pl.concat([empty.hostnames, *hostnames], how="diagonal")
    writer.add(HourlyAggregate(flow_rows, lookup_rows, name_rows, empty.details))
    writer.write()
