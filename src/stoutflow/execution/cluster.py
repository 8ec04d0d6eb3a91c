"""The executor on a Dask cluster. It checks the workers, and turns failures into messages."""

import logging
import os
import pickle
import sys
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.metadata import version
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import dask
import polars as pl
from distributed import Client, KilledWorker, LocalCluster
from distributed.comm.core import CommClosedError

from stoutflow.errors import InputError
from stoutflow.execution.executor import FrameStore, Task

CONNECT_TIMEOUT_SECONDS = 10
_GRACE_SECONDS = 0.5
WORKER_TIMEOUT_SECONDS = 60  # long enough for a worker to start, or to be restarted
# Polars's hashes partition the rows and change between releases. The others are pickled.
_PACKAGES = ("stoutflow", "polars", "numpy", "distributed")
# Packages that tasks use, and whose `__init__` imports their own modules.
_SELF_IMPORTING = (
    *("numpy", "polars", "stoutflow.signals"),
    *("stoutflow.features.asnm", "stoutflow.learn.portable"),
)
_ONE_THREAD = dict.fromkeys(("POLARS_MAX_THREADS", "NUMBA_NUM_THREADS", "OMP_NUM_THREADS"), "1")
LOCAL_SETTINGS: dict[str, object] = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,  # it only feeds the dashboard
    # Dask's own setting makes every large buffer fresh memory, paid for in page faults.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
}


class _Client(Client):
    def start(self, **options: Any) -> None:
        """Dask's own timeout ends once the connection is accepted, before the first answer."""
        # A little later than Dask's, which tells why a connection failed.
        Client.start(self, callback_timeout=CONNECT_TIMEOUT_SECONDS + _GRACE_SECONDS, **options)


class DaskExecutor:
    is_remote = True

    def __init__(self, address: str) -> None:
        """`address` is a scheduler's, or "local" to start a worker for each core."""
        self._address = address
        with ExitStack() as stack:
            self._client = client = stack.enter_context(_connect(address))
            with self._translate_errors():
                self.thread_count = self._wait_for_workers()
                # Functions of the standard library, because a worker may lack stoutflow.
                for package in _PACKAGES:
                    versions = client.run(version, package, on_error="return")
                    for worker, value in versions.items():
                        _check_version(
                            worker, package, value if isinstance(value, str) else "missing"
                        )
            self._resources = stack.pop_all()

    def close(self) -> None:
        self._resources.close()

    @property
    def store_frame(self) -> FrameStore:
        return _keep_in_memory

    def submit(self, name: str, function: Callable[..., Any], *args: object) -> Task:
        """Tasks among `args` stand for their results. Dask runs it again if its result is lost."""
        with self._translate_errors(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            key = f"{name}-{uuid.uuid4().hex}"
            task: Task = self._client.submit(
                _run_checked, _Requirements.from_process(), function, *args, key=key
            )
            return task

    def broadcast(self, value: object) -> Task:
        """Unlike scattered data, a task's stays with the scheduler, and outlives any worker."""
        return self.submit("sent", pickle.loads, cloudpickle.dumps(value))

    def get_result(self, task: Task) -> Any:
        with self._translate_errors():
            while True:
                try:
                    return task.result(timeout=CONNECT_TIMEOUT_SECONDS)
                except TimeoutError:
                    if task.status == "error":
                        raise
                    self._wait_for_workers()

    def _wait_for_workers(self) -> int:
        deadline = time.monotonic() + WORKER_TIMEOUT_SECONDS
        while not (threads := sum(self._client.nthreads().values())):
            if time.monotonic() > deadline:
                raise InputError(f"the cluster at {self._address} has no workers")
            time.sleep(0.1)
        return int(threads)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except KilledWorker as error:
            raise InputError(
                "workers died again and again on one task: they may need more memory"
            ) from error
        except (CancelledError, CommClosedError, RuntimeError, OSError) as error:
            if self._client.status == "running" and not isinstance(error, CancelledError):
                raise
            raise InputError(f"lost the scheduler at {self._address}") from error


def _keep_in_memory(frame: pl.DataFrame, page_starts: Sequence[int] = ()) -> pl.DataFrame:
    """Dask spills the results of tasks by itself."""
    return frame


@contextmanager
def _connect(address: str) -> Iterator[Client]:
    with ExitStack() as stack:
        warnings.filterwarnings("ignore", "Mismatched versions")  # `DaskExecutor` checks them
        target = stack.enter_context(_start_local_cluster()) if address == "local" else address
        try:
            client = _Client(target, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)  # type: ignore[no-untyped-call]
        except TimeoutError as error:
            raise InputError(
                f"no Dask scheduler answers at {address!r}: the connection was accepted,"
                f" but nothing came within {CONNECT_TIMEOUT_SECONDS:g} s"
            ) from error
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise InputError(f"no Dask scheduler answers at {address!r}: {error}") from error
        stack.callback(client.close)
        yield client


@contextmanager
def _start_local_cluster() -> Iterator[LocalCluster]:
    """A worker for each core. A scheduler runs what it is sent, so other users are kept out."""
    with (
        dask.config.set(LOCAL_SETTINGS),
        LocalCluster(
            n_workers=os.process_cpu_count() or 1,
            threads_per_worker=1,
            host="127.0.0.1",
            security=True,  # TLS both ways, with a key made for this run
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            silence_logs=logging.CRITICAL,
            env=_ONE_THREAD,
        ) as cluster,
    ):
        yield cluster


@cache
def _get_versions() -> dict[str, str]:
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    return {"Python": python, **{package: version(package) for package in _PACKAGES}}


def _check_version(worker: str, package: str, worker_version: str) -> None:
    if worker_version != (own_version := _get_versions()[package]):
        raise InputError(
            f"{package} is {own_version} here but {worker_version} on the worker {worker}: install"
            " the same on all"
        )


@dataclass(frozen=True)
class _Requirements:
    """What a task expects of its worker. Unpickling it imports the packages, each from its top.

    A worker unpickles on several threads, and two that enter a package at once, by different
    modules of it, can leave it half imported. This comes first in every task, so none can.
    """

    versions: dict[str, str]
    packages: list[str]

    @classmethod
    def from_process(cls) -> _Requirements:
        return cls(_get_versions(), [name for name in _SELF_IMPORTING if name in sys.modules])

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.versions == _get_versions():  # otherwise `_run_checked` refuses the task
            for package in self.packages:
                import_module(package)


def _run_checked(requirements: _Requirements, function: Callable[..., Any], *args: object) -> Any:
    """Workers may join after the others were checked."""
    for package, own_version in _get_versions().items():
        if requirements.versions[package] != own_version:
            raise InputError(
                f"a worker has {package} {own_version}, not {requirements.versions[package]}"
            )
    return function(*args)
