"""A state's records, events and MAC observations, in Parquet files by the hour of their start."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import UTC, datetime

import polars as pl

from stoutflow.flows.duplicates import drop_reimported_rows
from stoutflow.flows.encoding import encode_text
from stoutflow.flows.events import EVENT_SCHEMA
from stoutflow.flows.mac_observations import LOCATED_MAC_SCHEMA, merge_mac_observations
from stoutflow.flows.schema import (
    END_SECONDS,
    LABELS,
    PROVENANCE_SCHEMA,
    RECORD_SCHEMA,
    START_SECONDS,
    conform_to_schema,
)
from stoutflow.read.logs import Batch, TableName
from stoutflow.state.store import FileStatus, StateStore, StoredFile
from stoutflow.threads import map_in_threads

RECORD_KINDS = ("flows", "names")  # the kinds of file that are aggregated
RAW_KINDS = (*RECORD_KINDS, "leases")
_KIND_BY_TABLE: dict[TableName, str] = {
    "records": "flows",
    "events": "names",
    "mac_observations": "leases",
}
_TABLE_BY_KIND = {kind: table for table, kind in _KIND_BY_TABLE.items()}
_UNSTORED_COLUMNS = (*LABELS, "src_mac", "dst_mac")
_SCHEMAS: dict[str, Mapping[str, pl.DataType]] = {
    "flows": {
        name: dtype
        for name, dtype in (RECORD_SCHEMA | PROVENANCE_SCHEMA).items()
        if name not in _UNSTORED_COLUMNS
    },
    "names": EVENT_SCHEMA | PROVENANCE_SCHEMA,
    "leases": LOCATED_MAC_SCHEMA,
}
_TIMES = {
    "flows": (START_SECONDS, END_SECONDS),
    "names": (START_SECONDS, START_SECONDS),
    "leases": (pl.col("first"), pl.col("last")),
}
_MAX_SECONDS = datetime(9999, 1, 1, tzinfo=UTC).timestamp()
_MAX_FILES_PER_HOUR = 8  # a live feed would otherwise leave one for every second
_MAX_MERGED_ROWS = 2_000_000
_BATCH_ROWS = 200_000


class RecordWriter:
    def __init__(self, store: StateStore) -> None:
        self._store = store
        self._buffers = defaultdict[str, list[pl.DataFrame]](list)

    def add(self, batch: Batch) -> None:
        kind = _KIND_BY_TABLE[batch.table]
        self._buffers[kind].append(_conform(batch.rows, kind))

    @property
    def buffered_row_count(self) -> int:
        return sum(len(rows) for tables in self._buffers.values() for rows in tables)

    def write(self) -> None:
        """Hand the buffered rows to the store, as pending files."""
        for kind, tables in self._buffers.items():
            hour = (_TIMES[kind][0].clip(0, _MAX_SECONDS) // 3600).cast(pl.Int32)
            rows = pl.concat(tables).with_columns(hour=hour)
            for hour_rows in rows.partition_by("hour", include_key=False):
                _add_file(
                    self._store, kind, hour_rows, "current" if kind == "leases" else "pending"
                )
        self._buffers.clear()


def compact_files(store: StateStore, hours_with_duplicates: Iterable[int] = ()) -> None:
    """Merge the files of each hour that has many, or whose rows were imported twice."""
    duplicated, groups = set(hours_with_duplicates), defaultdict[object, list[StoredFile]](list)
    for file in store.list_files(*RAW_KINDS):
        if file.hour in duplicated or file.rows < _BATCH_ROWS:
            groups[file.kind, file.hour, file.status].append(file)
    for group in groups.values():
        max_count = 1 if group[0].hour in duplicated else _MAX_FILES_PER_HOUR
        files = list(filter(store.verify_file, group)) if len(group) > max_count else []
        if len(files) > 1 and sum(file.rows for file in files) <= _MAX_MERGED_ROWS:
            kind, tables = files[0].kind, [store.read_table(file.name) for file in files]
            rows = pl.concat(_conform(table, kind) for table in tables)
            rows = (
                merge_mac_observations([rows]) if kind == "leases" else drop_reimported_rows(rows)
            )
            for file in files:
                store.remove_file(file)
            _add_file(store, kind, rows, files[0].status)
            if store.unwritten_row_count > _MAX_MERGED_ROWS:
                store.flush()


def read_batches(
    store: StateStore,
    files: Iterable[StoredFile],
    select: Callable[[Batch], pl.DataFrame] = lambda batch: batch.rows,
) -> Iterator[Batch]:
    """Read the intact ones of `files`, and apply `select` to several at a time."""
    groups = defaultdict[str, list[list[StoredFile]]](lambda: [[]])
    for file in filter(store.verify_file, files):
        if sum(other.rows for other in groups[file.kind][-1]) >= _BATCH_ROWS:
            groups[file.kind].append([])
        groups[file.kind][-1].append(file)

    def read(group: list[StoredFile]) -> Batch:
        kind = group[0].kind
        rows = pl.concat(_conform(store.read_table(file.name), kind) for file in group)
        return Batch(_TABLE_BY_KIND[kind], select(Batch(_TABLE_BY_KIND[kind], rows)))

    batches = map_in_threads(read, (group for kind in groups.values() for group in kind))
    return (batch for batch in batches if batch.rows.height)


def load_mac_observations(store: StateStore, since: float, until: float) -> pl.DataFrame:
    files = (
        file for file in store.list_files("leases") if file.end >= since and file.first < until
    )
    return merge_mac_observations(batch.rows for batch in read_batches(store, files))


def _conform(rows: pl.DataFrame, kind: str) -> pl.DataFrame:
    """Columns that a schema has gained since a file was written are null."""
    rows = conform_to_schema(rows, _SCHEMAS[kind])
    return rows if kind == "leases" else encode_text(rows)


def _add_file(store: StateStore, kind: str, rows: pl.DataFrame, status: FileStatus) -> None:
    start, end = (time.clip(0, _MAX_SECONDS) for time in _TIMES[kind])
    times = rows.select(first=start.min(), last=start.max(), end=end.max()).row(0)
    store.add_file(StoredFile("", kind, status, rows.height, rows.height, *times), rows)
