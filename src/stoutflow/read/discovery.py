"""Finding the files that `watch` follows: those named, and their rotated copies."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from stoutflow.errors import InputError
from stoutflow.files.inputs import STATE_DATABASE_NAME, Input, expand_inputs
from stoutflow.read.formats.zeek_events import EVENT_LOG_KINDS, find_sibling_logs

# What follows a log's stem in its rotated copies: conn.log.1, conn.09:00-10:00.log.gz, eve.json.gz
_ROTATED_SUFFIX = re.compile(r"(\.[a-z]+)*([._-]+\d.*|\.(gz|bz2|xz|zst|old))")
_EVENT_LOG_NAME = re.compile(rf"(^|[._-])({'|'.join(EVENT_LOG_KINDS)})")
_ZEEK_DAY_GLOB = "[0-9][0-9][0-9][0-9]-[0-9][0-9]-[0-9][0-9]"


def is_rotated_copy(name: str, log_name: str) -> bool:
    stem = log_name.partition(".")[0]
    return (
        name != log_name
        and name.startswith(stem)
        and bool(_ROTATED_SUFFIX.fullmatch(name, len(stem)))
    )


def find_logs(
    inputs: Sequence[str], created: float, modified_since: float, warn: Callable[[str], None]
) -> list[tuple[Input, os.stat_result]]:
    """List them in reading order. Rotated copies count only if modified after `created`."""
    logs = []
    for name in inputs:
        for items, min_time in (
            (_list_named_logs(name, warn), modified_since),
            (_list_rotated_copies(Path(name)), max(created, modified_since)),
        ):
            for item in items:
                with suppress(OSError):  # it was rotated since the listing
                    if item.path and item.path.is_file():
                        status = item.path.stat()
                        if item.named or status.st_mtime >= min_time:
                            logs.append((item, status))

    def get_order(log: tuple[Input, os.stat_result]) -> tuple[bool, bool, int, str]:
        """Events precede the flows that they name, and rotated logs precede the current one."""
        item, status = log
        return (
            not _EVENT_LOG_NAME.search(Path(item.name).name),
            item.named,
            status.st_mtime_ns,
            item.name,
        )

    return sorted(logs, key=get_order)


def _list_named_logs(name: str, warn: Callable[[str], None]) -> Iterator[Input]:
    def warn_if_denied(error: OSError) -> None:
        if isinstance(error, PermissionError):
            warn(f"not following {error.filename}: {error.strerror}")

    path = Path(name)
    try:
        yield from expand_inputs([name])
    except InputError:
        # Between rotations there may be no file. An unreadable directory must hide no other.
        for directory, children, file_names in os.walk(path, onerror=warn_if_denied):
            if STATE_DATABASE_NAME in file_names:
                children.clear()
                continue
            children[:] = [child for child in children if child[0] != "."]
            yield from (
                Input(Path(directory, file), False) for file in file_names if file[0] != "."
            )
            for link in filter(Path.is_symlink, (Path(directory, child) for child in children)):
                with suppress(InputError):
                    yield from expand_inputs([link])
    if not path.is_dir():
        yield from map(Input, find_sibling_logs([path]))


def _list_rotated_copies(path: Path) -> Iterator[Input]:
    parent = (path if path.is_dir() else path.parent).absolute()
    # Zeek moves its logs from `current` to a sibling directory for each day.
    days = list(parent.parent.glob(_ZEEK_DAY_GLOB)) if parent.name == "current" else []
    for directory in days if path.is_dir() else [parent, *days]:
        with suppress(OSError):
            for copy in list(directory.iterdir()):
                if path.is_dir() or is_rotated_copy(copy.name, path.name):
                    yield Input(copy, named=False)
