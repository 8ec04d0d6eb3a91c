"""Streaming of the members of zip and tar archives, without extraction to disk."""

import io
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from datetime import datetime
from functools import partial
from typing import IO, Any, cast

from stoutflow.errors import InputError
from stoutflow.files.inputs import Input
from stoutflow.files.streams import Stream, check_expansion

MAX_MEMBERS = 100_000
MAX_HEADER_BYTES = 1 << 20  # per tar member; headers are read into memory
_SKIPPED_PATTERN = r"/$|(^|/)(\.(?!\.?/)|__MACOSX)"  # directories and hidden files
_CHUNK_BYTES = 64 << 10
_READ_ERRORS = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError)
_INDEX_ERRORS = (*_READ_ERRORS, ValueError, NotImplementedError, RecursionError)

# Name, modification time, and the function that opens the member, if it is readable.
type Member = tuple[str, float | None, Callable[[], IO[bytes] | None] | None]


def is_archive(stream: Stream) -> bool:
    header = stream.peek(512)
    is_workbook = b"[Content_Types].xml" in header or b"mimetype" in header
    return _is_tar(header) or (header.startswith(b"PK\x03\x04") and not is_workbook)


def _is_tar(header: bytes) -> bool:
    return header[257:263] in (b"ustar\0", b"ustar ")


def iter_members(archive: Stream, warn: Callable[[str], None]) -> Iterator[Stream]:
    """Yield each file that is not hidden. Finish reading one before requesting the next."""
    if archive.source.member:
        raise InputError(f"{archive.name}: an archive within an archive is not opened: unpack it")
    total_bytes = 0

    def count_bytes(size: int) -> None:
        nonlocal total_bytes
        total_bytes += size
        check_expansion(archive.name, total_bytes, archive.source.size or archive.consumed)

    iter_entries = _iter_tar_members if _is_tar(archive.peek(512)) else _iter_zip_members
    try:
        for index, (name, modified, open_member) in enumerate(iter_entries(archive)):
            if index == MAX_MEMBERS:
                raise InputError(f"{archive.name}: more files than the limit of {MAX_MEMBERS:,}")
            if re.search(_SKIPPED_PATTERN, name):
                continue
            name = f"{archive.name}/{name.removeprefix('./')}".encode(errors="replace").decode()
            if not (open_member and (file := open_member())):
                warn(
                    f"{name}: it is encrypted, sparse or packed in an unknown way, and is not read"
                )
                continue
            with file:
                reader = _LenientReader(file)
                source = Input(None, named=False, member=name, member_modified=modified)
                yield Stream(cast(IO[bytes], reader), source, count_bytes)
            count_bytes(0)  # over the limit, reject the whole archive and not only this member
            if reader.is_corrupt:
                warn(f"{name}: the archive is cut short or corrupt; the part before that was read")
    except _INDEX_ERRORS:
        archive.broken = archive.broken or "the archive is cut short or corrupt"


def _iter_zip_members(archive: Stream) -> Iterator[Member]:
    path = archive.source.path
    if not (path and path.is_file()) or archive.compressed:
        raise InputError(f"{archive.name}: a zip archive must be a plain file, not a pipe")
    with zipfile.ZipFile(path) as zip_file:
        if len(zip_file.filelist) > MAX_MEMBERS:
            raise InputError(f"{archive.name}: more files than the limit of {MAX_MEMBERS:,}")
        for info in sorted(zip_file.filelist, key=lambda info: info.filename):
            # With other methods, `zipfile` does not bound one read's output.
            is_supported = info.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
            open_member = (
                partial(zip_file.open, info) if is_supported and not info.flag_bits & 1 else None
            )
            yield info.filename, _convert_zip_time(info.date_time), open_member


def _convert_zip_time(date_time: tuple[int, int, int, int, int, int]) -> float | None:
    try:
        return datetime(*date_time).astimezone().timestamp() if date_time[0] > 1980 else None
    except ValueError:
        return None


def _iter_tar_members(archive: Stream) -> Iterator[Member]:
    reader = _LimitedReader(archive)
    with tarfile.open(fileobj=cast(IO[bytes], reader), mode="r|", bufsize=_CHUNK_BYTES) as tar:
        stream = cast(IO[bytes], tar.fileobj)
        while info := tar.next():
            if info.size < 0:
                raise tarfile.ReadError
            reader.limit = tar.offset + MAX_HEADER_BYTES
            open_member = None if info.issparse() else partial(tar.extractfile, info)
            yield info.name if info.isreg() else "/", info.mtime or None, open_member
            # `tarfile` would seek as far as a header specifies, even past EOF.
            while reader.position < tar.offset and stream.read(
                min(_CHUNK_BYTES, tar.offset - stream.tell())
            ):
                pass
            if reader.position < tar.offset:
                raise EOFError
        # It also treats a corrupt header as the end, where only zeros should follow.
        if reader.position < tar.offset + 512 or stream.read(_CHUNK_BYTES).strip(b"\0"):
            raise EOFError


class _LimitedReader:
    """Stops `tarfile` from reading an unbounded header into memory."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self.position, self.limit = stream, 0, MAX_HEADER_BYTES

    def read(self, size: int) -> bytes:
        if self.position > self.limit:
            raise InputError(f"{self._stream.name}: a member's header is over the limit of 1 MB")
        data = self._stream.read(size)
        self.position += len(data)
        return data


class _LenientReader(io.RawIOBase):
    """Reports EOF at corrupt data. Small reads preserve the data before it."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.is_corrupt = file, False

    def seekable(self) -> bool:
        return True  # so that Stream does not wait for more, as for a pipe

    def readinto(self, buffer: Any) -> int:
        try:
            data = b"" if self.is_corrupt else self._file.read(min(len(buffer), _CHUNK_BYTES))
        except _READ_ERRORS:
            data, self.is_corrupt = b"", True
        buffer[: len(data)] = data
        return len(data)

    def read(self, size: int = -1) -> bytes:
        return super().read(min(size, _CHUNK_BYTES)) or b""
