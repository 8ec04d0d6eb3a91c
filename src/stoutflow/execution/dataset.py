"""Tables whose rows are partitioned by a key, so that each partition can be processed alone."""

import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from math import ceil
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stoutflow.execution.executor import Executor, FrameStore, SpilledFrame, Task
from stoutflow.flows.schema import conform_to_schema
from stoutflow.progress import Progress

BUCKET_COUNT = 1024
# Enough to keep Polars efficient, and few enough to sort and copy freely.
PARTITION_ROWS = 400_000
_PAGE_BUCKETS = 32  # a spilled page holds this many, and each page costs a call
# A remote task takes a slice from every earlier task, so small ones would swamp the scheduler.
_REMOTE_SCALE = 3

type Offsets = NDArray[np.int64]  # the index of each bucket's first row, and the row count
type Tables = dict[str, pl.DataFrame]
type AddRows = Callable[[str, pl.DataFrame], None]


@dataclass(frozen=True)
class _SortedRows:
    """Rows of one table, sorted by bucket."""

    table: str
    rows: pl.DataFrame | SpilledFrame  # without the columns that are all null
    schema: pl.Schema
    offsets: Offsets

    def slice_buckets(self, low: int, high: int) -> _SortedRows:
        start, end = int(self.offsets[low]), int(self.offsets[high])
        offsets = self.offsets.clip(start, end) - start
        return replace(self, rows=self.rows.slice(start, end - start), offsets=offsets)

    def __sizeof__(self) -> int:
        """Dask decides by this what to move and what to spill."""
        return int(self.rows.estimated_size()) if isinstance(self.rows, pl.DataFrame) else 0


@dataclass(frozen=True)
class _Shard:
    """What one task added to a dataset, and the task's own `result`."""

    batches: list[_SortedRows]
    result: Any = None

    def get_result(self) -> Any:
        return self.result

    def get_offsets(self) -> Offsets:
        return sum((batch.offsets for batch in self.batches), np.zeros(BUCKET_COUNT + 1, np.int64))

    def slice_buckets(self, low: int, high: int) -> _Shard:
        batches = (batch for batch in self.batches if batch.offsets[high] > batch.offsets[low])
        return _Shard([batch.slice_buckets(low, high) for batch in batches])

    def __sizeof__(self) -> int:
        return sum(map(sys.getsizeof, self.batches))


class _ShardWriter:
    """Buffers rows, because sorting a small frame costs more in calls than in rows."""

    def __init__(self, key: pl.Expr, store_frame: FrameStore, buffer_rows: int) -> None:
        self._key, self._store_frame, self._buffer_rows = key, store_frame, buffer_rows
        self._buffers = defaultdict[str, list[pl.DataFrame]](list)
        self.batches: list[_SortedRows] = []
        self.row_count = 0

    def add(self, table: str, rows: pl.DataFrame) -> None:
        self._buffers[table].append(rows)
        self.row_count += rows.height
        if sum(map(len, self._buffers[table])) >= self._buffer_rows:
            self._flush_table(table)

    def take_shard(self, result: object = None) -> _Shard:
        for table in list(self._buffers):
            self._flush_table(table)
        batches, self.batches = self.batches, []
        return _Shard(batches, result)

    def _flush_table(self, table: str) -> None:
        rows = pl.concat(self._buffers.pop(table), how="diagonal")
        buckets = rows.select((self._key % BUCKET_COUNT).cast(pl.UInt16)).to_series().to_numpy()
        offsets = np.concatenate([[0], np.bincount(buckets, minlength=BUCKET_COUNT).cumsum()])
        populated = rows[[column.name for column in rows if column.count()]].rechunk()
        if rows.height:
            stored = self._store_frame(
                populated[np.argsort(buckets, kind="stable")], offsets[::_PAGE_BUCKETS].tolist()
            )
            self.batches.append(_SortedRows(table, stored, rows.schema, offsets))


class PartitionedDataset:
    """Partitions are in the order of the key's remainder by BUCKET_COUNT.

    Every task can run again, so on a cluster a lost worker costs only time.
    """

    def __init__(
        self,
        executor: Executor,
        key: pl.Expr,
        progress: Progress,
        partition_rows: int | None = None,
    ) -> None:
        self._executor, self._progress = executor, progress
        self._partition_rows = partition_rows or PARTITION_ROWS
        self._create_writer = partial(
            _ShardWriter, key, executor.store_frame, self._partition_rows // 2
        )
        self._writer = self._create_writer()
        self._shards: list[Task] = []

    def add(self, table: str, rows: pl.DataFrame) -> None:
        """Add rows that this process has."""
        self._writer.add(table, rows)
        if self._writer.batches and self._executor.is_remote:
            self._shards.append(self._executor.broadcast(self._writer.take_shard()))

    def add_from_task(self, stage: str, produce: Callable[..., Any], *arguments: object) -> Task:
        """Submit `produce(add, *arguments)`, and return a task for its result."""
        submit = self._executor.submit
        self._shards.append(submit(stage, _produce_shard, self._create_writer, produce, *arguments))
        # Dask runs tasks of this name where their input is, so the rows do not travel.
        return submit("split-stage", _Shard.get_result, self._shards[-1])

    def submit(self, stage: str, work: Callable[..., Any], *arguments: object) -> Iterator[Task]:
        """Submit `work(tables, *arguments)` for each partition. Yield each task when it is done."""
        executor, shared_work = self._executor, self._executor.broadcast(work)
        return self._run_partitions(
            stage,
            lambda *slices: executor.submit(
                stage, _process, shared_work, len(arguments), *arguments, *slices
            ),
        )

    def map[Result](self, stage: str, work: Callable[[Tables], Result]) -> Iterator[Result]:
        return map(self._executor.get_result, self.submit(stage, work))

    def repartition[Result](
        self, stage: str, work: Callable[[AddRows, Tables], Result], target: PartitionedDataset
    ) -> Iterator[Result]:
        """Like `map`, for `work` that also adds rows to `target`."""

        def produce(add: AddRows, *slices: _Shard) -> Result:
            return work(add, _read_tables(slices))

        shared = self._executor.broadcast(produce)
        tasks = self._run_partitions(stage, partial(target.add_from_task, stage, shared))
        return map(self._executor.get_result, tasks)

    @property
    def is_empty(self) -> bool:
        return not (self._shards or self._writer.row_count)

    def clear(self) -> None:
        self._shards.clear()

    def _run_partitions(self, stage: str, submit_work: Callable[..., Task]) -> Iterator[Task]:
        executor = self._executor
        if (shard := self._writer.take_shard()).batches:
            self._shards.append(executor.broadcast(shard))
        tasks = [
            executor.submit("split-stage", _Shard.get_offsets, shard) for shard in self._shards
        ]
        offsets = sum(map(executor.get_result, tasks), _Shard([]).get_offsets())
        pending = deque[tuple[Task, Task, int]]()

        def wait_for_next() -> Task:
            task, completion, high = pending.popleft()
            executor.get_result(completion)
            self._progress(stage, int(offsets[high]), int(offsets[-1]))
            return task

        for low, high in self._plan_partitions(offsets):
            slice_shard = partial(_Shard.slice_buckets, low=low, high=high)
            task = submit_work(
                *(executor.submit("split-shuffle", slice_shard, s) for s in self._shards)
            )
            # A remote result stays on its worker. A local one is waited for directly.
            completion = (
                executor.submit("split-stage", _ignore, task) if executor.is_remote else task
            )
            pending.append((task, completion, high))
            if len(pending) > executor.thread_count * (1 + executor.is_remote):
                yield wait_for_next()
        while pending:
            yield wait_for_next()

    def _plan_partitions(self, offsets: Offsets) -> Iterable[tuple[int, int]]:
        """Return ranges of buckets that have about the same number of rows."""
        count = ceil(offsets[-1] / self._partition_rows)
        if self._executor.is_remote:
            count = max(ceil(count / _REMOTE_SCALE), 2 * self._executor.thread_count)
        step = (
            _PAGE_BUCKETS if count <= BUCKET_COUNT // _PAGE_BUCKETS else 1
        )  # whole pages, if possible
        bounds = (
            np.searchsorted(offsets[::step], np.linspace(0, offsets[-1], count + 1)) * step
        ).tolist()
        return [(low, high) for low, high in pairwise(bounds) if offsets[high] > offsets[low]]


def _ignore(result: object) -> None:
    """Its task completes when that of `result` has."""


def _produce_shard(
    create_writer: Callable[[], _ShardWriter], produce: Callable[..., Any], *arguments: object
) -> _Shard:
    writer = create_writer()
    return writer.take_shard(produce(writer.add, *arguments))


def _process(work: Callable[..., Any], argument_count: int, *values: Any) -> Any:
    return work(_read_tables(values[argument_count:]), *values[:argument_count])


def _read_tables(shards: Sequence[_Shard]) -> Tables:
    frames = defaultdict[str, list[pl.DataFrame]](list)
    schemas = defaultdict[str, dict[str, pl.DataType]](dict)
    for batch in (batch for shard in shards for batch in shard.batches):
        is_spilled = isinstance(batch.rows, SpilledFrame)
        frames[batch.table].append(batch.rows.read() if is_spilled else batch.rows)  # type: ignore[union-attr, arg-type]
        schemas[batch.table] |= batch.schema
    return {
        table: conform_to_schema(pl.concat(frames[table], how="diagonal", rechunk=True), schema)
        for table, schema in schemas.items()
    }
