"""Following logs as they grow, are renamed, copied and truncated, or compressed."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import BinaryIO

from stoutflow.errors import InputError
from stoutflow.files.inputs import Input
from stoutflow.files.streams import Stream
from stoutflow.flows.ledger import Ledger, ReadContext
from stoutflow.read.checkpoints import FINGERPRINT_BYTES, Checkpoint, CheckpointIndex
from stoutflow.read.delimited import MAX_LINES_ABOVE_HEADER
from stoutflow.read.discovery import find_logs
from stoutflow.read.documents import DOCUMENT_HEAD_BYTES, DocumentSplitter
from stoutflow.read.format import OtherLogError, UnknownFormatError
from stoutflow.read.logs import Batch, BatchBuilder, TextLog, create_batch_builder, create_source_id
from stoutflow.read.mixed import MixedParser
from stoutflow.read.options import ReadOptions
from stoutflow.read.text import (
    HEAD_BYTES,
    MAX_LINE_BYTES,
    Block,
    extract_document_head,
    extract_head,
    replace_long_lines,
)

_BLOCK_BYTES = 8 << 20
_ACTIVE_SECONDS = 300  # after a file's last change; a writer may be slow to reopen its log
_MAX_OPEN_FILES = 200  # well within the usual limit of 1,024
_LISTING_PAUSE_FACTOR = 10  # so that listing a large archive takes at most a tenth of the time

type _FileId = tuple[int, int]


class GrowingLog:
    """Parses lines as they arrive. Raises UnknownFormatError if `start` shows no known log."""

    def __init__(self, start: bytes, context: ReadContext, builder: BatchBuilder) -> None:
        head = extract_head(start).decode("utf-8-sig", "replace").replace("\r", "")
        self._document = DocumentSplitter.of(
            start[:DOCUMENT_HEAD_BYTES].decode("utf-8-sig", "replace")
        )
        if self._document:
            if not head and len(start) > DOCUMENT_HEAD_BYTES:
                raise InputError(f"{context.name}: a document on one line, which only `scan` reads")
            head = extract_document_head(start[: start.rfind(b"\n") + 1], context.name) or ""
        self._log, self._builder, self.has_rows = TextLog(head, context), builder, False

    def restore_context(self, earlier: bytes) -> None:
        """Take the text before the first block, such as a query whose answer is yet to come."""
        if isinstance(self._log.parser, MixedParser) and not self._document:
            self._log.parser.recall(Block(earlier[: earlier.rfind(b"\n") + 1]))

    def parse(self, block: Block) -> list[Batch]:
        context, batches = self._log.context, list[Batch]()
        read_before, block = context.ledger.read, replace_long_lines(block)
        if self._document:
            text = block.data.decode(errors="replace")
            block = Block.of(self._document.lines(text, context.name, last=block.unfinished))
        for records in self._log.parse([block]):
            if records is not None:
                context.ledger.used += records.height
                batches += self._builder.build_record_batches(records)[0]
        batches += map(self._builder.build_event_batch, filter(len, self._log.take_events()))
        self._log.warn_of_event_errors(is_complete=False)
        self.has_rows |= bool(batches) or context.ledger.read > read_before
        return batches


@dataclass(frozen=True)
class FollowOptions:
    inputs: Sequence[str]
    reading: ReadOptions
    created: float = 0.0  # rotated copies from before this time are not opened
    modified_since: float = 0.0  # nor are a directory's files from before this time
    is_final: bool = False  # nothing will be read later, so a last line needs no line break


class Follower:
    """Yields each row of the logs once. `checkpoints` always match what it has yielded."""

    def __init__(
        self, options: FollowOptions, checkpoints: list[Checkpoint], ledger: Ledger
    ) -> None:
        self._options, self._ledger = options, ledger
        self._checkpoints, self._next_listing_time = CheckpointIndex(checkpoints), 0.0
        self._open_files: dict[_FileId, tuple[Input, BinaryIO]] = {}
        self._last_visits: dict[_FileId, tuple[str, Checkpoint | None]] = {}

    def poll(self) -> Iterator[list[Batch]]:
        """Yield the batches of each new block, oldest file first."""
        if time.monotonic() < self._next_listing_time:
            return
        started, options = time.thread_time(), self._options
        logs = find_logs(options.inputs, options.created, options.modified_since, self._ledger.warn)
        self._next_listing_time = time.monotonic() + _LISTING_PAUSE_FACTOR * (
            time.thread_time() - started
        )
        listed = {_get_file_id(status): (item, _get_stamp(status)) for item, status in logs}
        # A log that was moved elsewhere is still open here, and is read to its end first.
        for file_id, (item, file) in list(self._open_files.items()):
            if file_id not in listed:
                yield from self._visit_file(file_id, item, _get_stamp(os.fstat(file.fileno())))
            if not _is_active(file):
                self._open_files.pop(file_id)[1].close()
        for file_id, (item, stamp) in listed.items():
            yield from self._visit_file(file_id, item, stamp)
        for file_id in self._last_visits.keys() - listed - self._open_files.keys():
            del self._last_visits[file_id]
        self._checkpoints.remove_expired()

    def close(self) -> None:
        for _, file in self._open_files.values():
            file.close()

    def _visit_file(self, file_id: _FileId, item: Input, stamp: str) -> Iterator[list[Batch]]:
        last_stamp, checkpoint = self._last_visits.get(file_id, (None, None))
        if checkpoint:
            checkpoint.present = time.time()
        if stamp == last_stamp:
            return
        try:
            opened = self._open_files.get(file_id)
            with open(os.dup(opened[1].fileno()) if opened else item.name, "rb") as file:  # noqa: PTH123
                if _get_file_id(os.fstat(file.fileno())) == file_id:
                    yield from self._resume_file(file_id, item, file)
        except FileNotFoundError:
            pass  # rotated since the listing
        except (OSError, InputError) as error:
            cause = f"{item.name}: {error.strerror}" if isinstance(error, OSError) else str(error)
            if item.named and not self._ledger.used:
                raise InputError(cause) from error
            self._ledger.warn(f"not following {cause}")
            if not isinstance(error, OSError):  # granting a permission changes no stamp
                self._last_visits[file_id] = stamp, checkpoint

    def _resume_file(self, file_id: _FileId, item: Input, file: BinaryIO) -> Iterator[list[Batch]]:
        stamp, stream = _get_stamp(os.fstat(file.fileno())), _rewind(file, item)
        head = stream.peek(HEAD_BYTES)
        if stream.broken and len(head) < FINGERPRINT_BYTES and _is_active(file):
            return  # it is being compressed, and is too short yet to be identified
        checkpoint = self._checkpoints.find(
            head, stamp, lambda offset: _seek(file, item, offset)[1]
        )
        checkpoint = checkpoint or Checkpoint(source_id=create_source_id())
        try:
            if checkpoint.finished != stamp:
                yield from self._read_blocks(file, item, head, checkpoint)
        except UnknownFormatError as error:
            # In a shorter text, the header may yet be written.
            is_unreadable = b"\0" in head or head.count(b"\n") > MAX_LINES_ABOVE_HEADER
            if item.named and is_unreadable and not isinstance(error, OtherLogError):
                raise InputError(
                    f"{error}. Only text logs can be followed; pipe a capture to -"
                ) from error
        checkpoint.finished, checkpoint.present = stamp, time.time()
        self._last_visits[file_id] = stamp, checkpoint
        may_grow = (checkpoint.offset or item.named) and not stream.compressed and _is_active(file)
        if may_grow and file_id not in self._open_files and len(self._open_files) < _MAX_OPEN_FILES:
            self._open_files[file_id] = item, os.fdopen(os.dup(file.fileno()), "rb")

    def _open_log(self, file: BinaryIO, item: Input, head: bytes, source_id: int) -> GrowingLog:
        # One huge line may fill the head, and hide the log's format.
        has_long_line = len(head) - head.rfind(b"\n") > HEAD_BYTES // 2
        start = _rewind(file, item).peek(_BLOCK_BYTES) if has_long_line else head
        options = self._options.reading
        context = options.create_context(item.name, self._ledger, os.fstat(file.fileno()).st_mtime)
        builder = create_batch_builder(options, item.name, options.get_zone(item.path))
        return GrowingLog(start, context, replace(builder, source_id=source_id))

    def _read_blocks(
        self, file: BinaryIO, item: Input, head: bytes, checkpoint: Checkpoint
    ) -> Iterator[list[Batch]]:
        log, offset, line = (
            self._open_log(file, item, head, checkpoint.source_id),
            checkpoint.offset,
            checkpoint.line,
        )
        stream, tail = _seek(file, item, offset)
        if tail is None:
            return
        if offset and not stream.compressed:
            log.restore_context(
                os.pread(file.fileno(), min(offset, HEAD_BYTES), max(offset - HEAD_BYTES, 0))
            )
        read: Callable[[int], bytes] = stream.read if stream.compressed else file.read
        remainder, is_at_end = b"", False
        while not is_at_end:
            data = remainder + (chunk := read(_BLOCK_BYTES))
            if not stream.compressed and os.pread(file.fileno(), len(head), 0) != head:
                break  # it was truncated, and its rows are in the copy
            end, is_at_end = data.rfind(b"\n") + 1, not chunk
            block, is_complete = (
                Block(data[:end], line),
                self._options.is_final or stream.compressed,
            )
            if len(data) - end > MAX_LINE_BYTES:  # stopping here would stop every later run too
                self._ledger.skip("line is too long", 1, [f"{item.name}:{line + block.height}"])
                end = len(data)
            elif is_at_end and data and is_complete and not stream.broken:
                block, end = Block(data + b"\n", line, unfinished=True), len(data)
            batches = log.parse(block) if block.data else None
            offset, line, remainder = offset + end, line + block.height, data[end:]
            tail = (tail + data[max(0, end - FINGERPRINT_BYTES) : end])[-FINGERPRINT_BYTES:]
            if checkpoint.offset or log.has_rows:  # a header alone would match the next log too
                self._checkpoints.advance(checkpoint, head, tail, offset, line)
            if batches is not None:
                yield batches
        if stream.broken and not _is_active(file):
            self._ledger.warn(f"{item.name}: {stream.broken}")


def _rewind(file: BinaryIO, item: Input) -> Stream:
    file.seek(0)
    return Stream(file, item)


def _seek(file: BinaryIO, item: Input, offset: int) -> tuple[Stream, bytes | None]:
    """Go to `offset`, and return the fingerprint bytes before it, or None if the log is shorter."""
    stream, start = _rewind(file, item), max(0, offset - FINGERPRINT_BYTES)
    if stream.compressed:
        for skipped in range(0, start, _BLOCK_BYTES):
            stream.read(min(_BLOCK_BYTES, start - skipped))
        tail = stream.read(offset - start)
    else:
        file.seek(start)
        tail = file.read(offset - start)
    return stream, tail if len(tail) == offset - start else None


def _is_active(file: BinaryIO) -> bool:
    return abs(time.time() - os.fstat(file.fileno()).st_mtime) < _ACTIVE_SECONDS


def _get_file_id(status: os.stat_result) -> _FileId:
    return status.st_dev, status.st_ino


def _get_stamp(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns}"
