"""The state directory: immutable files, and the SQLite database that says which of them count.

New files are written first. One transaction then lists them, together with the checkpoints of the
logs that they came from, so a killed process loses nothing and repeats nothing.
"""

import errno
import fcntl
import io
import os
import re
import sqlite3
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import UTC, datetime
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

import polars as pl
from isal import isal_zlib

from stoutflow.errors import InputError
from stoutflow.files.inputs import STATE_DATABASE_NAME
from stoutflow.files.parquet import open_parquet
from stoutflow.flows.ledger import CoverageGap
from stoutflow.threads import map_in_threads
lazy from stoutflow.state.manifest import Manifest, parse_manifest

DATABASE_NAME, FORMAT_VERSION = STATE_DATABASE_NAME, 3
FORMAT_1_NAME = "state.json"
_BUSY_TIMEOUT_SECONDS = 30
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_EXCLUSIVE_LOCK = fcntl.LOCK_EX | fcntl.LOCK_NB
# No other file in the directory is ever read or deleted, whatever the database says.
_OWN_FILE = re.compile(r"part-\d+\.(parquet|jsonl)|[a-z_]+/\d{4}-\d\d-\d\d/\d\d-\d+\.parquet")
_SCHEMA = (
    *(f"DROP TABLE IF EXISTS {table}" for table in ("files", "windows", "findings")),
    "CREATE TABLE IF NOT EXISTS settings (key TEXT PRIMARY KEY, value TEXT NOT NULL)",
    """CREATE TABLE files (
        name TEXT PRIMARY KEY, kind TEXT NOT NULL, status TEXT NOT NULL, rows INTEGER NOT NULL,
        weight INTEGER NOT NULL, first REAL NOT NULL, last REAL NOT NULL, end REAL NOT NULL,
        size INTEGER NOT NULL, checksum INTEGER NOT NULL)""",
    "CREATE TABLE IF NOT EXISTS logs (fingerprint TEXT PRIMARY KEY, first REAL, last REAL)",
    """CREATE TABLE gaps (
        kind TEXT, why TEXT, first REAL NOT NULL, last REAL NOT NULL, PRIMARY KEY (kind, why))""",
    """CREATE TABLE findings (
        id TEXT, signal TEXT, score REAL NOT NULL, first REAL NOT NULL, last REAL NOT NULL,
        period_start REAL NOT NULL, period_end REAL NOT NULL, made_by TEXT NOT NULL,
        finding BLOB NOT NULL, PRIMARY KEY (id, signal))""",
    "CREATE TABLE IF NOT EXISTS queue (made REAL NOT NULL, queue BLOB NOT NULL)",
    # Rows are only ever added: a decision is undone by a later one.
    """CREATE TABLE IF NOT EXISTS decisions (
        number INTEGER PRIMARY KEY AUTOINCREMENT, decision BLOB NOT NULL)""",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)

# Called when the disk is full. It returns when another attempt is worthwhile.
type OnDiskFull = Callable[[InputError], None]
# Records are "pending" until they are aggregated. An aggregate without records is "sealed".
FileStatus = Literal["pending", "current", "sealed"]


class DiskFullError(InputError):
    pass


class StateBusyError(InputError):
    """Another process is writing the state."""


class CorruptStateError(InputError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path}: missing or damaged; restore it, or start with a new --state")


class StoredFile(NamedTuple):
    name: str
    kind: str
    status: FileStatus
    rows: int
    weight: int  # the number of records, flows or lookups that it stands for
    first: float  # the earliest and the latest start, and the latest end, in seconds
    last: float
    end: float
    size: int = 0
    checksum: int = 0  # CRC-32

    @property
    def number(self) -> int:
        return int(self.name.rpartition("-")[2].partition(".")[0])

    @property
    def hour(self) -> int:
        return int(self.first // 3600)

    def overlaps(self, spans: Iterable[tuple[float, float]]) -> bool:
        return any(self.end >= since and self.first < until for since, until in spans)


class StoredFinding(NamedTuple):
    id: str
    signal: str
    score: float
    first: float
    last: float
    period_start: float  # of its timelines
    period_end: float
    made_by: str  # the version and a digest of the settings
    finding: bytes


class StateStore:
    """A snapshot of the state. A writer's changes take effect at `commit`."""

    def __init__(self, directory: Path, database: sqlite3.Connection, *, is_writer: bool) -> None:
        self.directory, self._database, self.is_writer = directory, database, is_writer
        self.is_temporary = False
        self.on_disk_full: OnDiskFull | None = None
        self.max_cached_rows = 0  # of decoded files, which a long-running process reads repeatedly
        self.damaged_files: dict[str, StoredFile] = {}  # those that verification has found
        self._unwritten: dict[str, pl.DataFrame | bytes] = {}
        self._cache: dict[str, pl.DataFrame] = {}
        self._cache_lock = threading.Lock()
        self._statements: list[tuple[str, Sequence[Sequence[object]]]] = []
        self._committed_files: dict[str, StoredFile] = {}
        self._names_on_disk: set[str] = set()
        ((self.format_version,),) = self.query("PRAGMA user_version")
        if self.format_version > FORMAT_VERSION:
            path = directory / DATABASE_NAME
            raise InputError(f"{path}: state format {self.format_version} needs a newer stoutflow")
        if self.format_version < FORMAT_VERSION:
            self._statements += ((statement, [()]) for statement in _SCHEMA)

    def query(self, statement: str, *parameters: object) -> list[Any]:
        """Only this class and the migrations may call it."""
        with _translate_errors(self.directory):
            return self._database.execute(statement, parameters).fetchall()

    @cached_property
    def settings(self) -> dict[str, str]:
        self._committed_settings = dict(
            self.query("SELECT * FROM settings") if self.format_version else ()
        )
        return dict(self._committed_settings)

    @cached_property
    def manifest(self) -> Manifest:
        """The bookkeeping of `watch` and the alerts. It is loaded only on demand."""
        try:
            return parse_manifest(self.settings.get("manifest"))
        except ValueError as error:
            raise CorruptStateError(self.directory / DATABASE_NAME) from error

    def increment_counter(self, name: str, amount: int) -> None:
        self.manifest.counts[name] = self.manifest.counts.get(name, 0) + amount

    # Files

    @cached_property
    def files(self) -> dict[str, StoredFile]:
        rows = self.query("SELECT * FROM files") if self.format_version == FORMAT_VERSION else ()
        self._committed_files = {row[0]: StoredFile(*row) for row in rows}
        if not all(map(_OWN_FILE.fullmatch, self._committed_files)):
            raise CorruptStateError(self.directory / DATABASE_NAME)
        return dict(self._committed_files)

    def list_files(self, *kinds: str) -> list[StoredFile]:
        files = (file for file in self.files.values() if file.kind in kinds)
        return sorted(files, key=lambda file: (file.hour, file.number))

    def allocate_number(self) -> int:
        self.manifest.next_file += 1
        return self.manifest.next_file - 1

    def add_file(self, template: StoredFile, rows: pl.DataFrame, number: int | None = None) -> None:
        """Add `rows` under a new name, with the kind, status, weight and times of `template`."""
        hour = datetime.fromtimestamp(template.first, UTC)
        number = self.allocate_number() if number is None else number
        name = f"{template.kind}/{hour:%Y-%m-%d/%H}-{number}.parquet"
        self.files[name] = template._replace(name=name, rows=rows.height)
        self._unwritten[name] = rows
        self._add_to_cache(name, rows)

    def set_status(self, file: StoredFile, status: FileStatus) -> None:
        self.files[file.name] = self.files[file.name]._replace(status=status)

    def remove_file(self, file: StoredFile) -> None:
        for mapping in (self.files, self.damaged_files, self._cache):
            mapping.pop(file.name, None)

    def verify_file(self, file: StoredFile) -> bool:
        """Check its size and checksum. A file that fails is added to `damaged_files`."""
        if file.name in self._unwritten:
            return True
        file, path = self.files[file.name], self.directory / file.name
        try:
            status = path.stat()
            is_intact = status.st_size == file.size
            is_intact = is_intact and _compute_checksum(path, status.st_ctime_ns) == file.checksum
        except OSError:
            is_intact = False
        if is_intact:
            self.damaged_files.pop(file.name, None)
        else:
            self.damaged_files[file.name] = file
        return is_intact

    def scan_table(self, name: str) -> pl.LazyFrame:
        """The caller has verified the file."""
        if isinstance(rows := self._cache.get(name, self._unwritten.get(name)), pl.DataFrame):
            return rows.lazy()
        row_count = self.files[name].rows if name in self.files else 0
        try:
            return open_parquet(self.directory / name, name, row_count).table
        except (OSError, InputError) as error:
            raise CorruptStateError(self.directory / name) from error

    def read_table(self, name: str) -> pl.DataFrame:
        try:
            rows = self.scan_table(name).collect()
        except (OSError, pl.exceptions.PolarsError) as error:
            raise CorruptStateError(self.directory / name) from error
        self._add_to_cache(name, rows)
        return rows

    def add_spool(self, content: pl.DataFrame | bytes) -> str:
        """Return a name for `content`, which the next commit stores if the manifest has it."""
        suffix = "jsonl" if isinstance(content, bytes) else "parquet"
        self._unwritten[name := f"part-{self.allocate_number()}.{suffix}"] = content
        return name

    @property
    def unwritten_row_count(self) -> int:
        return sum(len(rows) for rows in self._unwritten.values() if isinstance(rows, pl.DataFrame))

    def clear_cache(self) -> None:
        self._cache.clear()

    def _add_to_cache(self, name: str, rows: pl.DataFrame) -> None:
        with self._cache_lock:
            self._cache.pop(name, None)
            self._cache[name] = rows
            excess = sum(map(len, self._cache.values())) - self.max_cached_rows
            while excess > 0:
                excess -= len(self._cache.pop(next(iter(self._cache))))

    # Logs, coverage gaps and findings

    def get_log_span(self, fingerprint: str | None) -> tuple[float, float] | None:
        """Return the times in a log that `scan` has read completely, if it has."""
        rows = self.query("SELECT first, last FROM logs WHERE fingerprint = ?", fingerprint)
        return rows[0] if rows else None

    def add_logs(self, fingerprints: Iterable[str], first: float, last: float) -> None:
        self._defer("REPLACE INTO logs VALUES (?, ?, ?)", *((f, first, last) for f in fingerprints))

    def forget_logs(self, first: float, last: float) -> None:
        """Have the logs that overlap this time read again when they are given again."""
        self._defer("DELETE FROM logs WHERE last >= ? AND first <= ?", (first, last))

    def add_gaps(self, gaps: Iterable[CoverageGap], first: float, last: float) -> None:
        statement = """INSERT INTO gaps VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE
            SET first = min(first, excluded.first), last = max(last, excluded.last)"""
        self._defer(statement, *((gap.kind, gap.why, first, last) for gap in gaps))

    def list_gaps(self, since: float, until: float) -> list[CoverageGap]:
        rows = self.query("SELECT kind, why FROM gaps WHERE last >= ? AND first < ?", since, until)
        return [CoverageGap(*row) for row in rows]

    def replace_findings(
        self, findings: Iterable[StoredFinding], since: float, until: float
    ) -> None:
        """Replace those within the period. One that began earlier is kept unless it is weaker."""
        self._defer("DELETE FROM findings WHERE first >= ? AND last < ?", (since, until))
        is_stronger = "excluded.score >= score"
        columns = ("score", "period_start", "period_end", "made_by", "finding")
        updates = (f"{name} = iif({is_stronger}, excluded.{name}, {name})" for name in columns)
        statement = f"""INSERT INTO findings VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)
            ON CONFLICT DO UPDATE SET {", ".join(updates)},
            first = min(first, excluded.first), last = max(last, excluded.last)"""
        self._defer(statement, *findings)

    def list_findings(self, since: float, until: float) -> list[StoredFinding]:
        rows = self.query("SELECT * FROM findings WHERE last >= ? AND first < ?", since, until)
        return [StoredFinding(*row) for row in rows]

    def get_first_times(self, before: float) -> dict[str, float]:
        """Map the id of each finding that began before this time to when it did."""
        return dict(
            self.query("SELECT id, min(first) FROM findings WHERE first < ? GROUP BY id", before)
        )

    def delete_history(self, before: float) -> None:
        for table in ("findings", "logs", "gaps"):
            self._defer(f"DELETE FROM {table} WHERE last < ?", (before,))

    # The triage queue and the decisions

    def get_queue_time(self) -> float | None:
        return next((made for (made,) in self.query("SELECT made FROM queue")), None)

    def get_queue(self) -> bytes | None:
        return next((queue for (queue,) in self.query("SELECT queue FROM queue")), None)

    def replace_queue(self, made: float, queue: bytes) -> None:
        self._defer("DELETE FROM queue", ())
        self._defer("INSERT INTO queue VALUES (?, ?)", (made, queue))

    def count_decisions(self) -> int:
        return int(self.query("SELECT count(*) FROM decisions")[0][0])

    def list_decisions(self) -> list[tuple[int, bytes]]:
        return self.query("SELECT number, decision FROM decisions ORDER BY number")

    def append_decisions(self, decisions: Iterable[bytes]) -> int:
        """Commit them at once, without the writer's lock, and return the last one's number."""
        with self._transaction():
            rows = ((decision,) for decision in decisions)
            self._database.executemany("INSERT INTO decisions (decision) VALUES (?)", rows)
            return int(self.query("SELECT last_insert_rowid()")[0][0])

    # Writing

    def flush(self) -> None:
        """Write the new files. They do not count until the commit, and are removed without one."""
        retry_on_disk_full(self._write_files, self.on_disk_full)

    def commit(self) -> None:
        self.flush()
        retry_on_disk_full(self._commit_transaction, self.on_disk_full)
        self._remove_files(self._names_on_disk - self._list_referenced_names())

    def find_files_on_disk(self) -> None:
        paths = (
            path.relative_to(self.directory).as_posix() for path in self.directory.rglob("*-*.*")
        )
        self._names_on_disk = set(filter(_OWN_FILE.fullmatch, paths))
        is_new = "manifest" not in self.settings and not (self.directory / FORMAT_1_NAME).exists()
        if self._names_on_disk and is_new:  # starting afresh would repeat every alert
            raise CorruptStateError(self.directory / DATABASE_NAME)

    def remove_uncommitted_files(self) -> None:
        if self.format_version == FORMAT_VERSION:
            uncommitted = self._names_on_disk - self._committed_files.keys()
            self._remove_files({name for name in uncommitted if "/" in name})

    def _defer(self, statement: str, *rows: Sequence[object]) -> None:
        """Run `statement` once for each row, as part of the next commit."""
        self._statements.append((statement, rows))

    def _list_referenced_names(self) -> set[str]:
        return self.files.keys() | self.manifest.list_spools()

    def _write_files(self) -> None:
        referenced = self._list_referenced_names()
        names = [name for name in self._unwritten if name in referenced]
        with _translate_errors(self.directory):
            for name, data in zip(names, map_in_threads(self._write_file, names), strict=True):
                if name in self.files:
                    checksum = isal_zlib.crc32(data)
                    self.files[name] = self.files[name]._replace(size=len(data), checksum=checksum)
                del self._unwritten[name]
        self._unwritten.clear()

    def _write_file(self, name: str) -> bytes:
        content, path = self._unwritten[name], self.directory / name
        if isinstance(content, pl.DataFrame):
            # Through memory, because Polars does not say why a file could not be written.
            content.write_parquet(buffer := io.BytesIO(), compression_level=1, statistics=False)
            content = buffer.getvalue()
        for directory in reversed(Path(name).parents):
            (self.directory / directory).mkdir(0o700, exist_ok=True)
        self._names_on_disk.add(name)
        path.unlink(missing_ok=True)  # left by a run that was killed
        with os.fdopen(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600), "wb") as file:
            file.write(content)
            file.flush()
            if not self.is_temporary:
                os.fsync(file.fileno())
        return content

    def _commit_transaction(self) -> None:
        self.settings["manifest"] = self.manifest.model_dump_json()
        self._committed_settings.pop("manifest", None)  # so that every commit is a write
        files, committed = self.files, self._committed_files
        changed = [file for name, file in files.items() if committed.get(name) != file]
        statements = [
            *self._statements,
            (
                "REPLACE INTO settings VALUES (?, ?)",
                list(self.settings.items() - self._committed_settings.items()),
            ),
            ("DELETE FROM files WHERE name = ?", [(name,) for name in committed.keys() - files]),
            ("REPLACE INTO files VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", changed),
        ]
        with self._transaction():
            for statement, rows in statements:
                for row in rows:
                    self._database.execute(statement, row)
        self._committed_files, self._committed_settings = dict(files), dict(self.settings)
        self._statements = []
        self.format_version = FORMAT_VERSION

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with _translate_errors(self.directory):
            self._database.execute("BEGIN IMMEDIATE")
            try:
                yield
                self._database.execute("COMMIT")
            finally:
                if self._database.in_transaction:
                    self._database.execute("ROLLBACK")

    def _remove_files(self, names: set[str]) -> None:
        """Skipped while a reader is open, whose snapshot may list them. A later commit does it."""
        with suppress(BlockingIOError), _lock_file(self.directory / "readers", _EXCLUSIVE_LOCK):
            for name in names:
                (self.directory / name).unlink(missing_ok=True)
                self._names_on_disk.discard(name)
                if "/" in name:
                    with suppress(OSError):  # it still holds other files
                        (self.directory / name).parent.rmdir()


def is_state_directory(directory: Path) -> bool:
    return any((directory / name).exists() for name in ("lock", FORMAT_1_NAME, DATABASE_NAME))


@contextmanager
def open_writer(
    directory: Path | None, on_disk_full: OnDiskFull | None = None
) -> Iterator[StateStore]:
    """Open the state for this process alone, without migrating it. None gives a temporary one."""
    is_temporary = directory is None
    with ExitStack() as stack:
        if directory is None:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="stoutflow-")))
        try:
            directory.mkdir(0o700, parents=True, exist_ok=True)
            has_files = any(path.name != "lost+found" for path in directory.iterdir())
            if has_files and not is_state_directory(directory):
                raise InputError(f"{directory} holds other files: give --state a folder of its own")
            with suppress(PermissionError):  # another user's directory; our files are still private
                directory.chmod(0o700)
            stack.enter_context(_lock_file(directory / "lock", _EXCLUSIVE_LOCK))
        except BlockingIOError:
            raise StateBusyError(f"{directory} is in use by another stoutflow") from None
        except OSError as error:
            raise InputError(f"cannot keep state in {directory}: {error.strerror}") from error
        has_index = any((directory / name).exists() for name in (DATABASE_NAME, FORMAT_1_NAME))
        if not has_index and any(directory.rglob("*-*.parquet")):
            raise CorruptStateError(directory / DATABASE_NAME)
        database = retry_on_disk_full(lambda: _connect(directory, create=True), on_disk_full)
        store = StateStore(directory, stack.enter_context(closing(database)), is_writer=True)
        store.is_temporary, store.on_disk_full = is_temporary, on_disk_full
        store.find_files_on_disk()
        store.list_files()  # so that the files which are committed are known
        stack.callback(store.remove_uncommitted_files)
        yield store


@contextmanager
def open_reader(directory: Path, *, snapshot: bool = True) -> Iterator[StateStore]:
    """Open the state beside any writer. With `snapshot`, its files stay until it is closed."""
    if not (directory / DATABASE_NAME).exists():
        raise CorruptStateError(directory / DATABASE_NAME)
    with ExitStack() as stack:
        database = stack.enter_context(closing(_connect(directory)))
        if snapshot:
            with _translate_errors(directory):
                stack.enter_context(_lock_file(directory / "readers", fcntl.LOCK_SH))
                database.execute("BEGIN")
        yield StateStore(directory, database, is_writer=False)


def retry_on_disk_full[Result](
    write: Callable[[], Result], on_disk_full: OnDiskFull | None
) -> Result:
    """Call `write`. On DiskFullError, call `on_disk_full` and retry; re-raise if it is None."""
    while True:
        try:
            return write()
        except DiskFullError as error:
            if not on_disk_full:
                raise
            on_disk_full(error)


def _connect(directory: Path, *, create: bool = False) -> sqlite3.Connection:
    path = directory / DATABASE_NAME
    with _translate_errors(directory), ExitStack() as stack:
        if not path.exists():  # SQLite gives its other files the same permissions
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
        database = sqlite3.connect(
            path, timeout=_BUSY_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
        )
        stack.callback(database.close)  # or its locks would block another attempt
        database.execute("PRAGMA trusted_schema = OFF")
        if create and database.execute("PRAGMA user_version").fetchone() == (0,):
            database.execute("PRAGMA auto_vacuum = FULL")
            database.execute("PRAGMA journal_mode = WAL")  # readers never wait for the writer
            database.execute("PRAGMA user_version")  # allocates the WAL index, which needs space
        stack.pop_all()
        return database


@lru_cache(1 << 16)
def _compute_checksum(path: Path, _change_time: int) -> int:
    return isal_zlib.crc32(path.read_bytes())


@contextmanager
def _lock_file(path: Path, operation: int) -> Iterator[None]:
    with os.fdopen(os.open(path, os.O_CREAT | os.O_RDWR, 0o600)) as file:
        fcntl.flock(file, operation)
        yield


@contextmanager
def _translate_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.OperationalError) as error:
        if isinstance(error, OSError):
            is_full = error.errno in _DISK_FULL_ERRNOS
        else:  # SQLite reports a quota, and no space for its shared memory, as I/O errors
            is_full = error.sqlite_errorcode & 0xFF in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)
        message = f"cannot write the state in {directory}: {error}"
        raise (DiskFullError if is_full else InputError)(message) from error
    except sqlite3.DatabaseError as error:
        raise CorruptStateError(directory / DATABASE_NAME) from error
