"""The decompressed bytes of an input, up to the first corruption or truncation."""

import bz2
import io
import lzma
import re
import select
import sys
import time
from collections.abc import Callable, Iterator
from compression import zstd
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import IO, Any, cast

from isal import isal_zlib

from stoutflow.errors import InputError
from stoutflow.files.inputs import Input

# Flow logs compress 5 to 50 times. The ratio is checked only above a size that is cheap to read.
MAX_EXPANSION = 500
MIN_EXPANSION_CHECK_BYTES = 64 << 20
# zstd can expand 32,000 times and gzip 1,000, so these bound one step's output at 32 MB.
_ZSTD_STEP_BYTES, _GZIP_STEP_BYTES = 1 << 10, 32 << 10
_FIRST_STEP_BYTES = 8 << 10
_GzipError = cast(type[Exception], isal_zlib.error)
_PIPE_WAIT_SECONDS = 0.2  # for more data, because each chunk has a fixed cost


class _CountingReader(io.RawIOBase):
    """Counts the bytes read from a file or pipe, and exposes the first few as `magic`."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.piped = file, not file.seekable()
        self.magic = self._buffer = file.read(10)
        self.consumed = 0

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        if self._buffer:
            data, self._buffer = self._buffer[:size], self._buffer[size:]
        else:
            data = self._file.read(size)
        self.consumed += len(data)
        return data

    def read_available(self, buffer: memoryview) -> int:
        """Fill `buffer`; from a pipe, wait for the first byte, but only briefly for the rest."""
        file = cast(io.BufferedReader, self._file)
        if self._buffer:
            head = self.read(len(buffer))
            buffer[: len(head)] = head
            return len(head)
        if not self.piped:
            size = file.readinto(buffer)
        else:
            size, deadline = 0, time.monotonic() + _PIPE_WAIT_SECONDS
            # read1, because readinto1 blocks on the pipe even when it has buffered bytes.
            while chunk := file.read1(min(len(buffer) - size, 1 << 16)):
                buffer[size : size + len(chunk)] = chunk
                size += len(chunk)
                timeout = deadline - time.monotonic()
                if (
                    size == len(buffer)
                    or timeout < 0
                    or not select.select([file], [], [], timeout)[0]
                ):
                    break
        self.consumed += size
        return size


def _create_frame_reader(
    create_decompressor: Callable[[], Any], step: int, file: _CountingReader
) -> Callable[[int], bytes]:
    """Decompress by frame: the libraries' readers miss truncation, or drop the data before it."""

    def iter_chunks() -> Iterator[bytes]:
        frame, data = None, b""
        # The first step is small, because many files are opened only to detect their format.
        while data := data or file.read(
            step if file.consumed >= _FIRST_STEP_BYTES else min(step, _FIRST_STEP_BYTES)
        ):
            if frame or (data := data.lstrip(b"\0")):  # padding may follow a frame
                frame = frame or create_decompressor()
                yield frame.decompress(data)
                frame, data = (None, frame.unused_data) if frame.eof else (frame, b"")
        if frame:
            raise EOFError

    nonempty_chunks = filter(None, iter_chunks())
    return lambda _size: next(nonempty_chunks, b"")


_DECOMPRESSORS: dict[bytes, Callable[[Any], Callable[[int], bytes]]] = {
    rb"\x1f\x8b": partial(
        _create_frame_reader, lambda: isal_zlib.decompressobj(wbits=31), _GZIP_STEP_BYTES
    ),
    rb"\xfd7zXZ\x00": lambda file: lzma.LZMAFile(file).read1,  # noqa: SIM115
    rb"BZh[1-9](1AY&SY|\x17rE8P)": lambda file: bz2.BZ2File(file).read1,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": partial(
        _create_frame_reader, zstd.ZstdDecompressor, _ZSTD_STEP_BYTES
    ),
}


class Stream:
    """Decompressed bytes. If they end early, `broken` has the cause; earlier bytes are valid."""

    def __init__(
        self, file: IO[bytes], source: Input, on_chunk: Callable[[int], None] | None = None
    ) -> None:
        """`on_chunk` receives each chunk's size, for a limit that several streams share."""
        self.source, self.name, self._on_chunk = source, source.name, on_chunk
        self.broken: str | None = None
        self._file = _CountingReader(file)
        opener = next((o for m, o in _DECOMPRESSORS.items() if re.match(m, self._file.magic)), None)
        self.compressed = opener is not None
        self.piped = self._file.piped
        self.paused = False  # the last `read_into` drained the pipe
        self._read = opener(self._file) if opener else self._file.read
        self._buffer = b""
        self._decompressed_bytes = 0

    @property
    def consumed(self) -> int:
        """The number of bytes read from the input, before decompression."""
        return self._file.consumed

    @property
    def compression_ratio(self) -> float:
        """Of what was read so far. Formats that read far ahead make it too low at first."""
        return self._decompressed_bytes / max(self.consumed, 1)

    def peek(self, size: int) -> bytes:
        data = self.read(size)
        self._buffer = data + self._buffer
        return data

    def read(self, size: int) -> bytes:
        """Return `size` bytes, or fewer at the end of the input."""
        chunks, length = [self._buffer] if self._buffer else [], len(self._buffer)
        while length < size and (chunk := self._read_chunk(size - length)):
            chunks.append(chunk)
            length += len(chunk)
        data = b"".join(chunks)
        self._buffer = data[size:]
        return data[:size]

    def read_into(self, buffer: memoryview) -> int:
        """Read available bytes without waiting for a pipe to fill `buffer`. 0 means EOF."""
        is_buffered = self.compressed or self._on_chunk
        if self._buffer or is_buffered:
            data = self.read(len(buffer) if is_buffered else min(len(buffer), len(self._buffer)))
            buffer[: len(data)] = data
            return len(data)
        try:
            size = self._file.read_available(buffer)
        except OSError as error:
            raise InputError(f"{self.name}: {error.strerror}") from error
        self.paused = size < len(buffer) and self.piped
        return size

    def _read_chunk(self, size: int) -> bytes:
        if self.broken:
            return b""
        try:
            chunk = self._read(size)
        except EOFError:
            self.broken = "the compressed file is cut short"
            return b""
        except (OSError, _GzipError, lzma.LZMAError, zstd.ZstdError) as error:
            if isinstance(error, OSError) and error.errno:
                raise InputError(f"{self.name}: {error.strerror}") from error
            self.broken = f"the compressed data is corrupt ({error})"
            return b""
        self._decompressed_bytes += len(chunk)
        check_expansion(self.name, self._decompressed_bytes, self.consumed)
        if self._on_chunk:
            self._on_chunk(len(chunk))
        return chunk


def get_max_decompressed_size(stored_bytes: int) -> int:
    return max(MIN_EXPANSION_CHECK_BYTES, MAX_EXPANSION * stored_bytes)


def check_expansion(name: str, decompressed_bytes: int, stored_bytes: int) -> None:
    if decompressed_bytes > get_max_decompressed_size(stored_bytes):
        raise InputError(
            f"{name}: expands more than {MAX_EXPANSION} times, which no real log does; "
            "if you trust it, decompress it first"
        )


@contextmanager
def open_stream(source: Input) -> Iterator[Stream]:
    try:
        opened = source.path.open("rb") if source.path else nullcontext(sys.stdin.buffer)
    except OSError as error:
        raise InputError(f"{source.name}: {error.strerror}") from error
    with opened as file:
        yield Stream(file, source)
