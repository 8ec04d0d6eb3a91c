"""The records and events of an input of any size, partitioned by address pair and joined on use."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import polars as pl

from stoutflow.context.assets import Assets
from stoutflow.context.identity import HostIdentityMap
from stoutflow.errors import InputError
from stoutflow.execution.dataset import BUCKET_COUNT, AddRows, PartitionedDataset, Tables
from stoutflow.execution.executor import Executor, FrameStore, Task, ThreadExecutor
from stoutflow.files.inputs import Input
from stoutflow.files.streams import open_stream
from stoutflow.flows.aggregates import (
    FlowPartition,
    HourlyAggregate,
    list_answer_hostnames,
    list_answers,
    select_lookups,
)
from stoutflow.flows.duplicates import drop_reimported_rows
from stoutflow.flows.encoding import decode_text, encode_text
from stoutflow.flows.events import EVENT_SCHEMA
from stoutflow.flows.hostnames import HostnameIndex, list_event_hostnames, merge_hostname_rows
from stoutflow.flows.join import JOIN_COLUMNS, hash_address_pair, join_and_count
from stoutflow.flows.ledger import JoinStatistics, Ledger, ReadContext
from stoutflow.flows.mac_observations import merge_mac_observations
from stoutflow.flows.networks import LocalNetworks, infer_local_networks
from stoutflow.flows.period import Period, merge_time_ranges
from stoutflow.flows.schema import END_SECONDS, RECORD_SCHEMA, START_HOUR, START_SECONDS
from stoutflow.flows.zones import ZoneMap
from stoutflow.read.concatenation import group_small_logs
from stoutflow.read.logs import Batch, TextLog
from stoutflow.read.options import Inputs, ReadOptions, list_input_names
from stoutflow.read.reader import LogReader, ReadStatus
from stoutflow.read.text import BLOCK_BYTES, peek_head_text
lazy from stoutflow.execution.cluster import DaskExecutor

_SHARD_BYTES = 2 * BLOCK_BYTES  # a larger log is shared among the workers


def open_executor(cluster: str | None) -> Executor:
    if cluster is None:
        return ThreadExecutor()
    if not find_spec("distributed"):
        raise InputError("--cluster needs the cluster extra: pip install 'stoutflow[cluster]'")
    return DaskExecutor(cluster)


class FlowDataset:
    """Fill it with `read` or `add`. It owns its executor, so close it after use."""

    def __init__(
        self, options: ReadOptions, assets: Assets | None = None, partition_rows: int | None = None
    ) -> None:
        self.options, self.assets, self.ledger = options, assets or Assets(), Ledger()
        self.progress, self.zones = options.progress, ZoneMap()
        self.inputs: Sequence[str | Path] = ()  # as the user named them, for reading packets again
        self.executor = open_executor(options.cluster)
        self._partition_rows, self._identity = partition_rows, HostIdentityMap()
        self._by_pair = self.create_dataset(hash_address_pair(self.assets.machine))
        self._mac_observations: list[pl.DataFrame] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._by_pair.clear()
        self.executor.close()

    def create_dataset(self, key: pl.Expr) -> PartitionedDataset:
        return PartitionedDataset(self.executor, key, self.progress, self._partition_rows)

    def read(self, inputs: Inputs) -> None:
        reader = LogReader(self.options, ReadStatus(self.ledger))
        self.inputs = list_input_names(inputs)
        delegate = self._read_on_workers if self.executor.is_remote else None
        for batch in reader.read_inputs(inputs, delegate):
            self.add(batch)
        self.zones = ZoneMap.infer(reader.status.zones, self.mac_observations)

    def add(self, batch: Batch) -> None:
        _add_batch(self._by_pair.add, self._mac_observations, batch)

    def add_rows(self, table: str, rows: pl.DataFrame) -> None:
        """Add "records", "events" or "answers". Unlike `add`, it derives no answers from events."""
        self._by_pair.add(table, rows)

    def release_rows(self) -> None:
        self._by_pair.clear()

    @property
    def mac_observations(self) -> pl.DataFrame:
        self._mac_observations[:] = [merge_mac_observations(self._mac_observations)]
        return self._mac_observations[0]

    @property
    def has_events(self) -> bool:
        return self.ledger.event_count > 0

    @property
    def is_empty(self) -> bool:
        return self._by_pair.is_empty

    @cached_property
    def local(self) -> LocalNetworks:
        if self.options.local:
            return LocalNetworks.given(self.options.local)
        return infer_local_networks(pl.concat(self._by_pair.map("profiling", _count_address_pairs)))

    @cached_property
    def period(self) -> Period:
        times = pl.concat(self._by_pair.map("profiling", _count_minutes))
        return Period.from_time_ranges(times, self.options.get_time_bounds()[0])

    @cached_property
    def hostnames(self) -> HostnameIndex:
        if not self.has_events:
            return HostnameIndex()
        rows = pl.concat(self._by_pair.map("naming", partial(_list_hostnames, zones=self.zones)))
        clients = self._identity.map_name_clients(rows).with_columns(self.assets.machine("src_ip"))
        return HostnameIndex.from_rows(clients)

    def aggregate(self) -> list[Task]:
        """Return tasks whose results are the partitions' `HourlyAggregate`s."""
        executor, statistics, aggregates = self.executor, JoinStatistics(), []
        work = partial(_aggregate, zones=self.zones, store_frame=executor.store_frame)
        for task in self._by_pair.submit("aggregating", work):
            if executor.is_remote:
                parts = [executor.submit("split-stage", _get_item, task, index) for index in (0, 1)]
            else:
                parts = list(map(executor.broadcast, executor.get_result(task)))
            statistics += executor.get_result(parts[0])
            aggregates.append(parts[1])
        self.ledger.joining = statistics
        return aggregates

    @property
    def hours_with_duplicates(self) -> frozenset[int]:
        return self.ledger.joining.reimported_hours

    def group_by_host(self, identity: HostIdentityMap) -> None:
        """From now on, a host's flows have one address, whichever it had at the time."""
        if self._identity or not identity:
            return
        zones, get_first_address = self.zones, self.assets.machine

        def add_host_keys(add: AddRows, tables: Tables) -> None:
            for table, rows in tables.items():
                hosts = identity.map_endpoints(
                    zones.qualify(rows, "src_ip", "dst_ip"), START_SECONDS
                )
                add(table, rows.hstack(hosts.select(pair=hash_address_pair(get_first_address))))

        by_host = self.create_dataset(pl.col("pair"))
        list(self._by_pair.repartition("following", add_host_keys, by_host))
        self._by_pair, self._identity = by_host, identity
        vars(self).pop("hostnames", None)

    def map_partitions[Result](
        self, stage: str, work: Callable[[FlowPartition], Result]
    ) -> Iterator[Result]:
        """Apply `work` to each partition. Its text is decoded, and its flows have FLOW_SCHEMA."""
        join = self._create_join()
        return self._count_joins(self._by_pair.map(stage, lambda tables: join(tables, work)))

    def repartition[Result](
        self,
        stage: str,
        work: Callable[[AddRows, FlowPartition], Result],
        target: PartitionedDataset,
    ) -> Iterator[Result]:
        """Like `map_partitions`, for `work` that also adds rows to `target`."""
        join = self._create_join()
        results = self._by_pair.repartition(
            stage, lambda add, tables: join(tables, partial(work, add)), target
        )
        return self._count_joins(results)

    def iter_flows(self) -> Iterator[pl.DataFrame]:
        return self.map_partitions("joining", lambda partition: partition.flows)

    def collect(self) -> pl.DataFrame:
        """Return all flows in time order."""
        return sort_flows_by_time(pl.concat(self.iter_flows()))

    def sort_by_time(self, tables: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        """Yield the rows of `tables` in time order, without holding them all in memory."""
        executor, key = ThreadExecutor(), self.period.get_bin(START_SECONDS, BUCKET_COUNT)
        by_time = PartitionedDataset(executor, key, self.progress, self._partition_rows)
        try:
            for rows in tables:
                by_time.add("flows", rows)
            yield from by_time.map("sorting", lambda tables: sort_flows_by_time(tables["flows"]))
        finally:
            executor.close()

    def _create_join(self) -> Callable[..., tuple[JoinStatistics, Any]]:
        zones, identity, assets = self.zones, self._identity, self.assets

        def join(
            tables: Tables, work: Callable[[FlowPartition], Any]
        ) -> tuple[JoinStatistics, Any]:
            statistics, (flows, *others) = _join_tables(tables, zones)
            decoded = map(decode_text, (flows.drop(JOIN_COLUMNS), *others))
            mapped = (assets.merged(identity.map_endpoints(t, START_SECONDS)) for t in decoded)
            return statistics, work(FlowPartition(*mapped))

        return join

    def _count_joins[Result](
        self, results: Iterable[tuple[JoinStatistics, Result]]
    ) -> Iterator[Result]:
        """Every pass joins the same records, so each gives the ledger the same statistics."""
        total = JoinStatistics()
        for statistics, result in results:
            total += statistics
            yield result
        self.ledger.joining = total

    def _read_on_workers(self, reader: LogReader, items: list[Input]) -> list[Input]:
        """Have the workers read the text logs. Return the other inputs."""
        worker_reader = reader.fork()
        worker_reader.options = replace(reader.options, progress=ReadOptions.progress)
        groups = list(group_small_logs(items, reader.get_group_key))
        shares = [(group, (0, 1)) for group in groups]
        grouped, remaining = {item for group in groups for item in group}, []
        for item in (item for item in items if item not in grouped):
            count = min(_count_shards(item, reader.options), self.executor.thread_count)
            shares += (([item], (index, count)) for index in range(count))
            remaining += [item] * (not count)
        tasks = [
            self._by_pair.add_from_task(
                "reading",
                _read_share,
                replace(worker_reader.fork(), shard=shard),
                [item.pin() for item in share],
            )
            for share, shard in shares
        ]
        for done, task in enumerate(tasks, start=1):
            status, mac_observations = self.executor.get_result(task)
            reader.status.merge(status)
            self._mac_observations += mac_observations
            self.progress("reading", done, len(tasks))
        return remaining


def open_flows(inputs: Inputs, options: ReadOptions, assets: Assets | None = None) -> FlowDataset:
    options.get_time_bounds()  # refuses invalid options before a cluster is started
    LocalNetworks.given(options.local)
    dataset = FlowDataset(options, assets)
    try:
        dataset.read(inputs)
    except BaseException:
        dataset.__exit__()
        raise
    return dataset


def create_empty_aggregate() -> HourlyAggregate:
    return HourlyAggregate.from_partition(_join_tables({}, ZoneMap())[1])


def sort_flows_by_time(flows: pl.DataFrame) -> pl.DataFrame:
    """Sort by start, and break ties so that the order of the input does not show."""
    return flows.sort("start", "src_ip", "src_port", "dst_ip", "dst_port", "proto")


def _add_batch(add: AddRows, mac_observations: list[pl.DataFrame], batch: Batch) -> None:
    if batch.table == "mac_observations":
        mac_observations.append(batch.rows)
        return
    add(batch.table, batch.rows)
    if batch.table == "events" and batch.rows["answers"].count():
        add("answers", list_answers(batch.rows))


def _count_shards(item: Input, options: ReadOptions) -> int:
    """Return how many workers can share the file, or 0 if it is no text log."""
    if not item.size:
        return 0
    context = ReadContext(item.name, Ledger(), options.tz, columns=options.columns, names=True)
    try:
        with open_stream(item) as stream:
            log = TextLog(peek_head_text(stream), context)
    except InputError:
        return 0
    return math.ceil(item.size / _SHARD_BYTES) if log.is_divisible else 1


def _read_share(
    add: AddRows, reader: LogReader, items: list[Input]
) -> tuple[ReadStatus, list[pl.DataFrame]]:
    reader, mac_observations = reader.fork(), list[pl.DataFrame]()  # the task may run again
    for item in items:
        item.check_pinned()
    for batch in reader.read_files(items):
        _add_batch(add, mac_observations, batch)
    return reader.status, [merge_mac_observations(mac_observations)]


def _get_item(values: Sequence[object], index: int) -> object:
    return values[index]


def _get_table(tables: Tables, name: str, zones: ZoneMap) -> pl.DataFrame:
    schema = {
        "records": RECORD_SCHEMA,
        "events": EVENT_SCHEMA,
        "answers": {name: EVENT_SCHEMA[name] for name in ("start", "src_ip", "name", "dst_ip")},
    }[name]
    if name not in tables:
        return encode_text(pl.DataFrame(schema=schema))
    rows = zones.qualify(tables[name], "src_ip", "dst_ip")
    return rows.drop("pair", "sensor", "zone", strict=False)


def _join_tables(tables: Tables, zones: ZoneMap) -> tuple[JoinStatistics, FlowPartition]:
    records, events, answers = (
        _get_table(tables, n, zones) for n in ("records", "events", "answers")
    )
    distinct_records = drop_reimported_rows(records)
    flows, statistics = join_and_count(distinct_records.drop("source", strict=False))
    distinct_events = drop_reimported_rows(events)
    pairs = ((records, distinct_records), (events, distinct_events))
    hours = frozenset(hour for pair in pairs for hour in _list_changed_hours(*pair))
    statistics += JoinStatistics(records.height - distinct_records.height, reimported_hours=hours)
    return statistics, FlowPartition(flows, distinct_events.drop("source", strict=False), answers)


def _list_changed_hours(before: pl.DataFrame, after: pl.DataFrame) -> list[int]:
    if before.height == after.height:
        return []
    old_counts, new_counts = (rows.group_by(hour=START_HOUR).len() for rows in (before, after))
    return old_counts.join(new_counts, on=["hour", "len"], how="anti")["hour"].to_list()


def _aggregate(
    tables: Tables, zones: ZoneMap, store_frame: FrameStore
) -> tuple[JoinStatistics, HourlyAggregate]:
    statistics, partition = _join_tables(tables, zones)
    return statistics, HourlyAggregate.from_partition(partition).map_timings(store_frame)


def _count_address_pairs(tables: Tables) -> pl.DataFrame:
    records = _get_table(tables, "records", ZoneMap())
    is_single = (pl.coalesce("src_packets", "packets") <= 1).fill_null(False)
    pairs = records.group_by("src_ip", "dst_ip", "src_local", "dst_local", single_packet=is_single)
    return pairs.len("count")


def _count_minutes(tables: Tables) -> pl.DataFrame:
    ends = {"records": END_SECONDS, "events": START_SECONDS}
    times = pl.concat(
        _get_table(tables, name, ZoneMap()).select(first=START_SECONDS, end=end)
        for name, end in ends.items()
    )
    return merge_time_ranges(times.with_columns(last="first", count=pl.lit(1, pl.Int64)))


def _list_hostnames(tables: Tables, zones: ZoneMap) -> pl.DataFrame:
    events = drop_reimported_rows(_get_table(tables, "events", zones))
    lookups = select_lookups(events).with_columns(count=1, first=START_SECONDS, last=START_SECONDS)
    return merge_hostname_rows(
        pl.concat([list_answer_hostnames(lookups), list_event_hostnames(events)])
    )
