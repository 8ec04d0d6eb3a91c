"""Atomic writing of outputs, never over an input or an unrelated file."""

import os
import re
import secrets
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stoutflow.errors import InputError
from stoutflow.files.kinds import OutputKind

STDIN, STDOUT, STDERR = 0, 1, 2
_STATE_FILE_PATTERN = re.compile(r"state\.(json|db.*)|lock|readers|part-.*|\d\d-\d+\.parquet")

Output = tuple[Path | None, OutputKind]


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, whose content becomes `path` only if the block succeeds."""
    try:
        with (
            _spool_to_stream(path)
            if _is_stream(path)
            else _replace_atomically(path) as temporary_path
        ):
            yield temporary_path
    except OSError as error:
        raise make_write_error(path, error.strerror or str(error)) from error


def check_outputs(
    outputs: Iterable[Output], inputs: Iterable[str | Path | None] = (), state: Path | None = None
) -> None:
    """Raise InputError, before any work, for `outputs` that are unwritable or would destroy data.

    An input is a file, "-" for standard input, or a directory, which protects all its files.
    """
    input_ids = {_get_file_id(STDIN if str(name) == "-" else Path(name)) for name in inputs if name}
    output_ids: set[tuple[int, int] | Path] = set()
    for path, kind in outputs:
        if path is None:
            continue
        try:
            target = Path(os.path.realpath(path))
            file_id = _get_file_id(path)
            is_in_state = state and target.is_relative_to(state.resolve())
            if is_in_state and _STATE_FILE_PATTERN.fullmatch(target.name):
                raise make_write_error(path, "the state keeps a file of that name; choose another")
            if problem := _find_write_problem(path, target):
                raise make_write_error(path, problem)
            if path.is_file() and input_ids & {file_id, *map(_get_file_id, target.parents)} - {
                None
            }:
                raise make_write_error(path, "it is one of the inputs; choose another name")
            if (file_id or target) in output_ids and not path.is_char_device():
                raise make_write_error(path, "it is given for two outputs; give each its own name")
            if _has_readable_data(path) and not kind.matches(path):
                raise make_write_error(
                    path, f"it exists, and is not {kind.name}; choose another name"
                )
        except OSError as error:
            raise make_write_error(path, error.strerror or str(error)) from error
        output_ids.add(file_id or target)


def make_write_error(path: Path, cause: str) -> InputError:
    return InputError(f"cannot write {path}: {' '.join(cause.split())}")


def _find_write_problem(path: Path, target: Path) -> str | None:
    with suppress(FileNotFoundError, NotADirectoryError):
        path.stat()  # raises for an invalid name, where `is_dir` and `exists` return False
    if path.is_dir():
        return "it is a folder; give a file name"
    if _get_standard_descriptor(path):
        return None
    if path.exists() and not os.access(path, os.W_OK):
        return "the file is read-only"
    if _is_stream(path):
        return None
    if not target.parent.is_dir():
        return f"there is no folder {target.parent}"
    if not os.access(target.parent, os.W_OK | os.X_OK):
        return f"no permission to write in {target.parent}"
    return None


def _has_readable_data(path: Path) -> bool:
    """A write-only file is assumed to be a sink that was set up on purpose."""
    readable = path.is_file() and os.access(path, os.R_OK)
    return readable and not _is_stream(path) and path.stat().st_size > 0


def _get_file_id(file: Path | int) -> tuple[int, int] | None:
    """Return the device and inode, which symbolic and hard links to `file` share."""
    try:
        status = os.stat(file)  # noqa: PTH116 (also takes a descriptor)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _get_standard_descriptor(path: Path) -> int | None:
    """Return STDOUT or STDERR if `path` refers to the same file."""
    file_id = _get_file_id(path)
    return next((fd for fd in (STDOUT, STDERR) if file_id and file_id == _get_file_id(fd)), None)


def _is_stream(path: Path) -> bool:
    """Devices, pipes and redirected standard output must be written to, never replaced."""
    return path.exists() and (not path.is_file() or _get_standard_descriptor(path) is not None)


@contextmanager
def _replace_atomically(path: Path) -> Iterator[Path]:
    target = Path(os.path.realpath(path))  # preserves a symbolic link
    temporary_path = target.with_name(f".stoutflow-{secrets.token_hex(6)}.part")
    mode = stat.S_IMODE(target.stat().st_mode) if target.exists() else None
    # The temporary copy of a private file is private too. A new file follows the umask.
    temporary_path.touch(0o666 if mode is None else 0o600, exist_ok=False)
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())  # some file systems report a full disk only now
        if mode is not None:
            temporary_path.chmod(mode)
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def _spool_to_stream(path: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="stoutflow-") as directory:
        temporary_path = Path(directory, "output")
        temporary_path.touch()
        yield temporary_path
        sys.stdout.flush()
        # Reopening /dev/stdout would truncate a file that the shell is appending to.
        descriptor = _get_standard_descriptor(path)
        with (
            os.fdopen(os.dup(descriptor), "wb") if descriptor else path.open("wb") as stream,
            temporary_path.open("rb") as file,
        ):
            shutil.copyfileobj(file, stream)
