"""The executor interface, and its implementation on threads, which spills large data to disk."""

import os
import tempfile
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import IO, Any, Protocol

import polars as pl

from stoutflow.errors import InputError
from stoutflow.flows.encoding import TEXT
from stoutflow.threads import THREAD_COUNT

type Task = Any  # an executor's handle for a result

MAX_RESIDENT_BYTES = 200_000_000  # of stored frames; further ones are spilled


@dataclass(frozen=True)
class SpilledFrame:
    """A slice of a frame in a temporary file. Encoded text is stored as its codes."""

    file: IO[bytes]
    page_rows: Sequence[int]  # the first row of each page, and the frame's row count
    page_offsets: Sequence[int]  # where each page starts, and where the last one ends
    template: pl.DataFrame  # has no rows; it keeps the schema and the dictionary alive
    offset: int
    height: int

    def slice(self, offset: int, height: int) -> SpilledFrame:
        return replace(self, offset=self.offset + offset, height=height)

    def read(self) -> pl.DataFrame:
        first_page = bisect_right(self.page_rows, self.offset) - 1
        end_page = bisect_left(self.page_rows, self.offset + self.height)
        pages = [
            pl.read_ipc_stream(os.pread(self.file.fileno(), end - start, start))
            for start, end in pairwise(self.page_offsets[first_page : end_page + 1])
        ]
        rows = pl.concat(pages).slice(self.offset - self.page_rows[first_page], self.height)
        encoded = [name for name, dtype in self.template.schema.items() if dtype == TEXT]
        return rows.with_columns(pl.col(encoded).cat.to(TEXT))


class FrameStore(Protocol):
    def __call__(
        self, frame: pl.DataFrame, page_starts: Sequence[int] = ()
    ) -> pl.DataFrame | SpilledFrame:
        """Keep a large frame for a later task. Slices between `page_starts` read fastest."""


class Executor(Protocol):
    """Runs functions, possibly in another process, so they must pickle and have no side effects."""

    thread_count: int
    is_remote: bool

    @property
    def store_frame(self) -> FrameStore: ...

    def submit(self, name: str, function: Callable[..., Any], *arguments: object) -> Task:
        """Schedule a call. A task among `arguments` stands for its result."""

    def broadcast(self, value: object) -> Task:
        """Return a task whose result is `value`, so that it is sent only once."""

    def get_result(self, task: Task) -> Any: ...

    def close(self) -> None: ...


class ThreadExecutor:
    is_remote = False

    def __init__(self) -> None:
        self.thread_count = THREAD_COUNT
        self._pool = ThreadPoolExecutor(THREAD_COUNT)
        self._lock, self._stored_bytes = threading.Lock(), 0
        self._file: IO[bytes] | None = None

    def submit(self, name: str, function: Callable[..., Any], *arguments: object) -> Task:
        # Tasks start in order, so those that one waits for are already running.
        def run() -> Any:
            return function(*(a.result() if isinstance(a, Future) else a for a in arguments))

        return self._pool.submit(run)

    def broadcast(self, value: object) -> Task:
        task = Future[object]()
        task.set_result(value)
        return task

    def get_result(self, task: Task) -> Any:
        return task.result()

    def store_frame(
        self, frame: pl.DataFrame, page_starts: Sequence[int] = ()
    ) -> pl.DataFrame | SpilledFrame:
        self._stored_bytes += int(frame.estimated_size())
        if self._stored_bytes <= MAX_RESIDENT_BYTES or frame.is_empty():
            return frame
        codes = frame.with_columns(pl.col(pl.Categorical).to_physical())
        page_rows = sorted({0, *page_starts, frame.height})
        pages = [
            codes[start:end].write_ipc_stream(None).getbuffer()
            for start, end in pairwise(page_rows)
        ]
        try:
            with self._lock:
                # The file has no name, so no way of ending the process leaves it behind.
                self._file = self._file or tempfile.TemporaryFile(prefix="stoutflow-")  # noqa: SIM115
                offsets = [self._file.tell()]
                for page in pages:
                    offsets.append(offsets[-1] + self._file.write(page))
                self._file.flush()
        except OSError as error:
            raise InputError(
                f"cannot write working files ({error}): set TMPDIR to a directory with more"
                " free space"
            ) from error
        return SpilledFrame(self._file, page_rows, offsets, frame.clear(), 0, frame.height)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        if self._file:
            with suppress(OSError):  # on a full disk, closing retries the failed write
                self._file.close()
