"""Standard input as a feed: a capture, or a log's lines as they arrive."""

import io
import os
import queue
import select
import sys
import threading
import time
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from typing import cast

from stoutflow.errors import InputError
from stoutflow.files.inputs import Input
from stoutflow.files.streams import Stream
from stoutflow.flows.ledger import Ledger
from stoutflow.read.follow import GrowingLog
from stoutflow.read.format import UnknownFormatError
from stoutflow.read.logs import Batch, create_batch_builder
from stoutflow.read.options import ReadOptions
from stoutflow.read.reader import LogReader, ReadStatus
from stoutflow.read.text import HEAD_BYTES, MAX_LINE_BYTES, Block, replace_long_lines

_STDIN = 0
_POLL_SECONDS = 0.2
_CHUNK_BYTES = 8 << 20
_MAX_QUEUED_CHUNKS = 4  # after which the writer blocks
_ASCII_MAGIC_NUMBERS = (b"\n\r\r", b"BZh")  # of pcapng and bzip2


class PipeReader:
    """Reads on its own thread, so that `watch` keeps its schedule while the pipe is silent."""

    def __init__(self, options: ReadOptions) -> None:
        self.ledger, self.has_ended = Ledger(), False
        self._queue = queue.Queue[tuple[list[Batch] | Exception | None, Ledger]](_MAX_QUEUED_CHUNKS)
        # The readers get a new pipe as standard input. `finish` closes it, so that they return the
        # flows that are still open.
        self._stopping, source, (read_end, write_end) = threading.Event(), os.dup(_STDIN), os.pipe()
        os.dup2(read_end, _STDIN)
        os.close(read_end)
        threading.Thread(target=self._relay_input, args=(source, write_end), daemon=True).start()
        threading.Thread(target=self._parse_input, args=(options,), daemon=True).start()

    def poll(self) -> Iterator[list[Batch]]:
        for _ in range(self._queue.qsize()):
            item, self.ledger = self._queue.get()
            if isinstance(item, list):
                yield item
                continue
            self.has_ended = True
            # Being stopped before the first flow is no fault of the input.
            if item and not (self._stopping.is_set() and isinstance(item, InputError)):
                raise item

    def finish(self) -> Iterator[list[Batch]]:
        """Stop reading, and yield the rest of what has arrived."""
        self._stopping.set()
        while not self.has_ended:
            yield from self.poll()
            time.sleep(_POLL_SECONDS / 10)

    def _relay_input(self, source: int, write_end: int) -> None:
        with os.fdopen(write_end, "wb") as output, suppress(BrokenPipeError):
            for is_last in iter(self._stopping.is_set, None):
                if select.select([source], [], [], 0 if is_last else _POLL_SECONDS)[0]:
                    data = os.read(source, _CHUNK_BYTES)
                    output.write(data)
                    output.flush()
                    is_last = is_last or not data
                if is_last:
                    break

    def _parse_input(self, options: ReadOptions) -> None:
        ledger = Ledger()
        try:
            start = cast(io.BufferedReader, sys.stdin.buffer).peek(16)[:16]
            is_text = start.removeprefix(BOM_UTF8).isascii() and not start.startswith(
                _ASCII_MAGIC_NUMBERS
            )
            binary = (
                [batch] for batch in LogReader(options, ReadStatus(ledger)).read_inputs(["-"])
            )
            for batches in _parse_lines(ledger, options) if is_text else binary:
                self._queue.put((batches, deepcopy(ledger)))
            self._queue.put((None, ledger))
        except Exception as error:
            self._queue.put((error, ledger))


def _parse_lines(ledger: Ledger, options: ReadOptions) -> Iterator[list[Batch]]:
    stream, buffer = Stream(sys.stdin.buffer, Input(None)), memoryview(bytearray(_CHUNK_BYTES))
    context, builder = (
        options.create_context(stream.name, ledger),
        create_batch_builder(options, stream.name, None),
    )
    log, data, line, size = None, b"", 1, 1
    while size:
        size = stream.read_into(buffer)
        is_unfinished = not size and bool(data.strip()) and not data.endswith(b"\n")
        data += buffer[:size] if size else b"\n"
        end = data.rfind(b"\n") + 1
        block = replace_long_lines(Block(data[:end], line, is_unfinished))
        remainder = data[end : end + MAX_LINE_BYTES + 1]
        try:
            log = log or GrowingLog(block.data, context, builder)
        except UnknownFormatError:
            if not size or len(block.data) > HEAD_BYTES or b"\0" in data:
                raise
            data = block.data + remainder
            continue  # the header may yet arrive
        data, line = remainder, line + block.height
        if block.data:
            yield log.parse(block)
