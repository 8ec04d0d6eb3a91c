"""Expansion of input names to files."""

import glob
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from stoutflow.errors import InputError

STATE_DATABASE_NAME = "state.db"
_PINNED_BYTES = 4096


@dataclass(frozen=True)
class Input:
    """A file, or standard input if `path` is None."""

    path: Path | None
    named: bool = True  # False if found in a directory or by a glob, among unrelated files
    member: str | None = None  # the full name of an archive member, which has no `path`
    member_modified: float | None = None
    pinned: tuple[str, bytes] | None = None  # see `pin`

    @property
    def name(self) -> str:
        if self.pinned:
            return self.pinned[0]
        return self.member or ("standard input" if self.path is None else str(self.path))

    @property
    def modified(self) -> float | None:
        is_file = self.path and self.path.is_file()
        return self.path.stat().st_mtime if self.path and is_file else self.member_modified

    def pin(self) -> Input:
        """Return it for another machine: with an absolute path, its name and its first bytes."""
        assert self.path
        return replace(self, path=self.path.absolute(), pinned=(self.name, self._read_start()))

    def check_pinned(self) -> None:
        assert self.pinned
        try:
            if not self._read_start().startswith(self.pinned[1]):
                raise InputError(f"{self.path}: a worker finds another file under this name")
        except OSError as error:
            raise InputError(
                f"{self.path}: a worker cannot read it ({error.strerror});"
                " every worker needs the inputs at the same path"
            ) from error

    def _read_start(self) -> bytes:
        assert self.path
        with self.path.open("rb") as file:
            return file.read(_PINNED_BYTES)

    def __str__(self) -> str:
        return self.name

    @property
    def size(self) -> int | None:
        return self.path.stat().st_size if self.path and self.path.is_file() else None


def expand_inputs(inputs: Sequence[str | Path | Input]) -> list[Input]:
    """Return each file once, even if several names or links refer to it."""
    if not inputs:
        raise InputError("no input given: name a file, a folder or - for standard input")
    items: dict[tuple[int, int] | None, Input] = {}
    for name in inputs:
        try:
            for item in [name] if isinstance(name, Input) else _expand_name(str(name)):
                status = item.path and item.path.stat()
                identity = (status.st_dev, status.st_ino) if status else None
                if item.named or identity not in items:
                    items[identity] = item
        except OSError as error:
            raise InputError(f"{error.filename or name}: {error.strerror}") from error
    return list(items.values())


def _expand_name(name: str) -> list[Input]:
    if name == "-":
        return [Input(None)]
    path = Path(name)
    if path.exists() and not path.is_dir():
        return [Input(path)]
    if name and path.is_dir():
        if _is_state_directory(path):
            raise InputError(
                f"{name}: a stoutflow state, not a directory of logs; use --state {name}"
            )
        matches = [path]
    elif not (matches := list(map(Path, sorted(glob.glob(name, recursive=True))))):  # noqa: PTH207
        raise InputError(f"{name}: no such file or folder")
    else:
        matches = _exclude_state_contents(matches, path)
    files = [Input(file, named=False) for match in matches for file in _walk_files(match)]
    if not files:
        raise InputError(f"{name}: the folder holds no files")
    return files


def _is_state_directory(directory: Path) -> bool:
    return (directory / STATE_DATABASE_NAME).is_file()


def _exclude_state_contents(matches: list[Path], pattern: Path) -> list[Path]:
    """Drop the matches inside a state directory, from the one where `pattern` starts downward."""
    literal_parents = [parent for parent in pattern.parents if not glob.has_magic(str(parent))]
    directories = {parent for match in matches for parent in match.parents}
    directories.difference_update(literal_parents[1:])
    states = set(filter(_is_state_directory, directories))
    return [match for match in matches if states.isdisjoint(match.parents)]


def _walk_files(path: Path) -> Iterator[Path]:
    """Yield regular files in name order, except those of states.

    Symbolic links to directories are followed, because Zeek's `current` is one.
    """
    if path.is_file():
        yield path
    if not path.is_dir():
        return
    visited: set[Path] = set()
    for directory, children, names in os.walk(path, onerror=_raise_error, followlinks=True):
        if STATE_DATABASE_NAME in names:
            children.clear()
            continue
        resolved = Path(directory).resolve()
        children[:] = [] if resolved in visited else sorted(c for c in children if c[0] != ".")
        visited.add(resolved)
        yield from filter(Path.is_file, (Path(directory, n) for n in sorted(names) if n[0] != "."))


def _raise_error(error: OSError) -> None:
    raise error
