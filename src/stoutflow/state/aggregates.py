"""A state's hourly aggregates, and how new records change them.

The unit of change is one address pair in one hour. Only the units that new rows can affect are
joined and aggregated again, together with the stored rows around them.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import polars as pl

from stoutflow.execution.flows import FlowDataset
from stoutflow.flows.aggregates import AGGREGATE_VERSION, GroupedRows, HourlyAggregate, list_answers
from stoutflow.flows.encoding import TEXT, get_code, hash_codes, map_text
from stoutflow.flows.events import explode_answers
from stoutflow.flows.schema import END_SECONDS, START_HOUR
from stoutflow.flows.zones import ZoneMap
from stoutflow.read.logs import Batch
from stoutflow.read.options import ReadOptions
from stoutflow.state.records import RECORD_KINDS, compact_files, load_mac_observations, read_batches
from stoutflow.state.store import FileStatus, StateStore, StoredFile

type Span = tuple[float, float]

DAY = 86400
TIMING_KINDS = ("flow_timings", "lookup_timings")
AGGREGATE_KINDS = ("conversations", "lookups", "hostnames", "details", "endpoints", *TIMING_KINDS)
# Records of one flow are at most two hours apart, and the flow may have begun an hour before that.
_CONTEXT_HOURS = 3
_MAX_BUFFERED_ROWS = 2_000_000
_MAX_MERGED_ROWS = 250_000  # a larger aggregate is rewritten only if its own groups change
_HOUR, _LOW, _HIGH = pl.col("hour"), pl.col("low"), pl.col("high")
_RANGE_SCHEMA = {"pair": pl.UInt64, "low": pl.Int32, "high": pl.Int32}


@dataclass(frozen=True)
class _StoredFrame:
    store: StateStore
    name: str

    def read(self) -> pl.DataFrame:
        return self.store.read_table(self.name)


@dataclass(frozen=True, eq=False)
class StoredAggregate:
    """The files of one HourlyAggregate, whose hours are in one UTC day."""

    store: StateStore
    files: dict[str, StoredFile]  # by kind

    @property
    def summary(self) -> StoredFile:
        return self.files["conversations"]

    @property
    def day(self) -> int:
        return int(self.summary.first // DAY)

    @property
    def is_sealed(self) -> bool:
        return self.summary.status == "sealed"

    def overlaps(self, since: float, until: float) -> bool:
        return self.summary.end >= since and self.summary.first < until

    def verify(self, *kinds: str) -> bool:
        files = (self.files[kind] for kind in kinds or self.files)
        return all([self.store.verify_file(file) for file in files])  # noqa: C419 (checks each)

    def scan(self, kind: str) -> pl.LazyFrame:
        return self.store.scan_table(self.files[kind].name)

    def read(self, kind: str) -> pl.DataFrame:
        return self.store.read_table(self.files[kind].name)

    def load(self) -> HourlyAggregate:
        """The timings are read when they are needed."""
        conversations, lookups = (
            GroupedRows(
                self.read(kind),
                _StoredFrame(self.store, self.files[timings].name)
                if timings in self.files
                else None,
            )
            for kind, timings in zip(("conversations", "lookups"), TIMING_KINDS, strict=True)
        )
        return HourlyAggregate(conversations, lookups, self.read("hostnames"), self.read("details"))

    def remove(self) -> None:
        for file in self.files.values():
            self.store.remove_file(file)


def list_aggregates(store: StateStore) -> list[StoredAggregate]:
    files = defaultdict[int, dict[str, StoredFile]](dict)
    for file in store.list_files(*AGGREGATE_KINDS):
        files[file.number][file.kind] = file
    return [StoredAggregate(store, group) for group in files.values()]


class AggregateWriter:
    """Splits aggregates by day, and buffers them so that a day has few files.

    The hours from `split_hour` on get files of their own, which a live feed can replace cheaply.
    """

    def __init__(
        self, store: StateStore, status: FileStatus = "current", split_hour: float = math.inf
    ) -> None:
        self._store, self._status, self._split_hour = store, status, split_hour
        self._buffers, self._row_count = defaultdict[int, list[HourlyAggregate]](list), 0

    def add(self, aggregate: HourlyAggregate) -> None:
        key = _HOUR.clip(0) // 24 * 2 + (_HOUR.cast(pl.Float64) >= self._split_hour).cast(pl.Int32)
        for value, part in aggregate.split(key).items():
            self._buffers[value].append(part)
        self._row_count += aggregate.row_count
        if self._row_count > _MAX_BUFFERED_ROWS:
            self.write()

    def has_rows_beside(self, stored: StoredAggregate) -> bool:
        """Return whether buffered rows belong in the same files as those of `stored`."""
        return stored.day * 2 + (stored.summary.last >= self._split_hour * 3600) in self._buffers

    def write(self) -> None:
        while self._buffers:
            self._add_files(HourlyAggregate.concat(self._buffers.popitem()[1]))
            if self._store.unwritten_row_count > _MAX_BUFFERED_ROWS // 2:
                self._store.flush()
        self._row_count = 0

    def _add_files(self, aggregate: HourlyAggregate) -> None:
        conversations, lookups, tables = (
            aggregate.conversations,
            aggregate.lookups,
            aggregate.tables,
        )
        end = pl.max_horizontal("last", "^end$|^last_input$")
        times = pl.concat(
            rows.select(pl.min("first"), pl.max("last"), end=end.max()) for rows in tables
        )
        first, last, latest_end = times.select(pl.min("first").clip(0), pl.max("last", "end")).row(
            0
        )
        contents = (*tables, _list_endpoints(aggregate), conversations.timings, lookups.timings)
        number = self._store.allocate_number()
        for kind, rows in zip(AGGREGATE_KINDS, contents, strict=True):
            if isinstance(rows, pl.DataFrame):
                template = StoredFile(
                    "", kind, self._status, 0, aggregate.row_count, first, last, latest_end
                )
                self._store.add_file(template, rows, number)


def _list_endpoints(aggregate: HourlyAggregate) -> pl.DataFrame:
    """Index the servers and names, so that later periods need not read the whole aggregate."""
    totals = pl.col("count").cast(pl.Int64).sum(), pl.min("first"), pl.max("last")
    attempts = aggregate.conversations.groups.lazy().filter(purpose="attempt")
    lookups = aggregate.lookups.groups.group_by("name", "answers").agg(totals)
    tables = (
        attempts.group_by("dst_ip", "name").agg(totals).with_columns(is_answer=False).collect(),
        explode_answers(lookups).with_columns(is_answer=True),
        lookups.filter(pl.col("answers").is_null()).with_columns(is_answer=True).drop("answers"),
        aggregate.hostnames.select("dst_ip", "name", "is_answer", "count", "first", "last"),
    )
    return pl.concat(tables, how="diagonal").group_by("dst_ip", "name", "is_answer").agg(totals)


def load_zones(store: StateStore) -> ZoneMap:
    stored = json.loads(store.settings.get("zones", "{}"))
    return ZoneMap(frozenset(stored.get("names", ())), stored.get("sensors", {}))


class AggregateUpdate:
    """Brings the aggregates up to date with the pending records. The caller commits."""

    def __init__(self, store: StateStore, dataset: FlowDataset) -> None:
        self._store, self._dataset = store, dataset
        self._older_pending = [f for f in store.list_files(*RECORD_KINDS) if f.status == "pending"]
        ends = (f.end for f in store.list_files(*RECORD_KINDS) if f.status == "current")
        # Rows after this hour cannot affect anything that is stored.
        self._last_hour = max(ends, default=-math.inf) / 3600 + _CONTEXT_HOURS
        self._encoded_text = pl.Series([""], dtype=TEXT)  # keeps the codes in `_ranges` valid
        self._ranges = [pl.DataFrame(schema=_RANGE_SCHEMA)]
        self._zone_names: set[str | None] = set()
        self.end_hours: set[int] = set()  # in which the new rows end

    def add(self, batch: Batch) -> None:
        """Take rows that the caller also writes to the store, to avoid reading them back."""
        if batch.table == "mac_observations":
            return
        self._dataset.add(batch)
        rows = batch.rows
        end = (END_SECONDS // 3600).cast(pl.Int32) if batch.table == "records" else START_HOUR
        self.end_hours.update(rows.select(end.unique()).to_series())
        self._zone_names.update(rows["zone"].unique())
        if (
            math.isfinite(self._last_hour)
            and (rows := rows.filter(self._last_hour >= START_HOUR)).height
        ):
            self._ranges.append(
                _merge_ranges(rows.select(pair=_get_pair_key(), low=START_HOUR, high=end))
            )
            if batch.table == "events":
                answers = list_answers(rows).select(
                    pair=_get_pair_key(), low=START_HOUR, high=START_HOUR
                )
                self._ranges.append(_merge_ranges(answers))

    def apply(self) -> None:
        store = self._store
        for batch in read_batches(store, self._older_pending):
            self.add(batch)
        self._dataset.zones = zones = self._update_zones()
        stored = [aggregate for aggregate in list_aggregates(store) if not aggregate.is_sealed]
        current = [file for file in store.list_files(*RECORD_KINDS) if file.status == "current"]
        version = json.dumps(
            [AGGREGATE_VERSION, len(zones.names) > 1, sorted(zones.zone_by_sensor.items())]
        )
        is_outdated = store.settings.get("aggregate_version", version) != version
        store.settings["aggregate_version"] = version
        rebuilt_days = {a.day for a in stored if is_outdated or not a.verify()}
        if not (self.end_hours or rebuilt_days):
            return
        for batch in read_batches(store, (f for f in current if f.first // DAY in rebuilt_days)):
            hours = batch.rows.select(pair=_get_pair_key(), low=START_HOUR, high=START_HOUR)
            self._ranges.append(_merge_ranges(hours))
        for aggregate in stored:
            if aggregate.day in rebuilt_days:
                aggregate.remove()
        stored = [aggregate for aggregate in stored if aggregate.day not in rebuilt_days]
        replaced = _widen_ranges(_merge_ranges(pl.concat(self._ranges)), stored, "end")
        self._add_context(_widen_ranges(replaced, stored, "last_input"), current)
        self._replace_units(replaced, stored, has_zones=len(zones.names) > 1)
        for file in store.list_files(*RECORD_KINDS):
            if file.status == "pending":
                store.set_status(file, "current")
        compact_files(store, self._dataset.hours_with_duplicates)

    def _update_zones(self) -> ZoneMap:
        """Zones are only ever added, because findings and decisions name them."""
        known = load_zones(self._store)
        zones = ZoneMap(known.names | self._zone_names, known.zone_by_sensor)
        if self.end_hours and None in zones.names:
            span = min(self.end_hours) * 3600, (max(self.end_hours) + 1) * 3600
            inferred = ZoneMap.infer(zones.names, load_mac_observations(self._store, *span))
            sensors = {**inferred.zone_by_sensor, **known.zone_by_sensor}
            zones = ZoneMap(zones.names | set(sensors.values()), sensors)
        stored = {"names": sorted(zones.names, key=str), "sensors": zones.zone_by_sensor}
        self._store.settings["zones"] = json.dumps(stored)
        return zones

    def _add_context(self, ranges: pl.DataFrame, files: Iterable[StoredFile]) -> None:
        """Add the stored rows that are in `ranges` to the dataset."""
        spans = ranges.select("low", "high").unique().rows()
        is_in_range = _is_in_ranges(ranges, _get_pair_key(), START_HOUR)
        for batch in read_batches(
            self._store, (f for f in files if any(a <= f.hour <= b for a, b in spans))
        ):
            self._dataset.add_rows(batch.table, batch.rows.filter(is_in_range))
            if batch.table == "events":
                self._dataset.add_rows("answers", list_answers(batch.rows).filter(is_in_range))

    def _replace_units(
        self, ranges: pl.DataFrame, stored: list[StoredAggregate], *, has_zones: bool
    ) -> None:
        is_replaced = _is_in_ranges(ranges, _get_pair_key(has_zones=has_zones), _HOUR)
        is_live = 0 < len(self.end_hours) <= _CONTEXT_HOURS
        split_hour = max(self.end_hours) - _CONTEXT_HOURS - 1 if is_live else math.inf
        writer = AggregateWriter(self._store, split_hour=split_hour)
        for aggregate in self._aggregate_dataset():
            if ranges.height:  # the rest is context
                aggregate = aggregate.filter_groups(is_replaced | (self._last_hour < _HOUR))
            writer.add(aggregate)
            self._drop_sealed_copies(aggregate)
        spans = ranges.select(_LOW, _HIGH).unique().rows()
        for old in reversed(stored):
            first_hour, last_hour = old.summary.hour, old.summary.last // 3600
            is_merged = old.summary.weight < _MAX_MERGED_ROWS and writer.has_rows_beside(old)
            if is_merged or any(low <= last_hour and first_hour <= high for low, high in spans):
                aggregate = old.load()
                retained = aggregate.filter_groups(~is_replaced)
                if is_merged or retained.group_count < aggregate.group_count:
                    writer.add(retained)
                    old.remove()
        writer.write()

    def _drop_sealed_copies(self, new: HourlyAggregate) -> None:
        """Drop the sealed groups that `new` has too, because an expired log was given again."""
        days = set(new.list_hours() // 24)
        sealed = [a for a in list_aggregates(self._store) if a.is_sealed and a.day in days]
        if not sealed:
            return
        key = hash_codes("src_ip", "dst_ip", "first", "last", pl.col("count").cast(pl.Int64))
        is_copy = key.is_in(
            pl.concat(rows.select(key) for rows in new.tables).to_series().implode()
        )
        writer = AggregateWriter(self._store, "sealed")
        for old in filter(StoredAggregate.verify, sealed):
            aggregate = old.load()
            if (retained := aggregate.filter_groups(~is_copy)).group_count < aggregate.group_count:
                writer.add(retained)
                old.remove()
        writer.write()

    def _aggregate_dataset(self) -> Iterator[HourlyAggregate]:
        tasks = self._dataset.aggregate()
        self._dataset.release_rows()
        while tasks:
            yield self._dataset.executor.get_result(tasks.pop())


def update_aggregates(store: StateStore, options: ReadOptions | None = None) -> set[int]:
    """Aggregate the pending records, and return the hours in which they end."""
    with FlowDataset(options or ReadOptions()) as dataset:
        update = AggregateUpdate(store, dataset)
        update.apply()
    return update.end_hours


def list_hour_spans(hours: set[int]) -> list[Span]:
    """Merge hours since 1970 into spans of consecutive ones."""
    spans: list[Span] = []
    for hour in sorted(hours):
        start = spans.pop()[0] if spans and spans[-1][1] == hour * 3600 else hour * 3600.0
        spans.append((start, (hour + 1) * 3600.0))
    return spans


def _get_pair_key(*, has_zones: bool = False) -> pl.Expr:
    """Return a key for both directions of a pair of bare addresses, valid in this process only."""
    codes = [get_code(column) for column in ("src_ip", "dst_ip")]
    if has_zones:
        bare = (
            map_text(pl.col(c), lambda text: text.str.replace("%.*", ""), TEXT)
            for c in ("src_ip", "dst_ip")
        )
        codes = [address.to_physical().cast(pl.UInt64) for address in bare]
    return pl.min_horizontal(codes) * (1 << 32) + pl.max_horizontal(codes)


def _merge_ranges(ranges: pl.DataFrame) -> pl.DataFrame:
    return ranges.drop_nulls("pair").group_by("pair").agg(_LOW.min(), _HIGH.max())


def _is_in_ranges(ranges: pl.DataFrame, pair: pl.Expr, hour: pl.Expr) -> pl.Expr:
    if ranges.is_empty():
        return hour.is_null()
    ranges = ranges.sort("pair")
    pairs, lows, highs = (ranges[name].to_numpy() for name in _RANGE_SCHEMA)

    def compute_mask(columns: Sequence[pl.Series]) -> pl.Series:
        keys, hours = (column.fill_null(0).to_numpy() for column in columns)
        indices = pairs.searchsorted(keys).clip(max=len(pairs) - 1)
        is_match = (pairs[indices] == keys) & (lows[indices] <= hours) & (hours <= highs[indices])
        return pl.Series(is_match) & columns[0].is_not_null()

    return pl.map_batches([pair, hour], compute_mask, pl.Boolean, is_elementwise=True)


def _widen_ranges(ranges: pl.DataFrame, stored: list[StoredAggregate], reach: str) -> pl.DataFrame:
    """Widen by the context, and to all hours of the long flows whose `reach` column overlaps."""
    ranges = ranges.with_columns(_LOW - _CONTEXT_HOURS, _HIGH + _CONTEXT_HOURS)
    if ranges.is_empty():
        return ranges
    since, until = ranges.select(_LOW.min() * 3600.0, (_HIGH.max() + 1) * 3600.0).row(0)
    last_hour = (pl.max_horizontal(reach, "last_input") // 3600).cast(pl.Int32)
    tables = [ranges]
    for aggregate in stored:
        if aggregate.overlaps(since, until):
            groups = aggregate.read("conversations").select(
                "src_ip", "dst_ip", "hour", last_hour=last_hour
            )
            long_flows = groups.filter(pl.col("last_hour") >= _HOUR + 2)
            long_flows = long_flows.with_columns(pair=_get_pair_key(has_zones=True)).join(
                ranges, on="pair"
            )
            overlapping = long_flows.filter(pl.col("last_hour") >= _LOW, _HOUR <= _HIGH)
            tables.append(overlapping.select("pair", low="hour", high="last_hour"))
    return _merge_ranges(pl.concat(tables))
