"""`serve`: preparing a state for the triage page."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from stoutflow.errors import InputError
from stoutflow.run.review import Review
from stoutflow.run.scan import scan
from stoutflow.run.scanner import Scanner, ScanOptions
from stoutflow.run.state_scanner import describe_settings, load_settings
from stoutflow.state.migration import open_state, read_state
from stoutflow.state.store import StateBusyError


@contextmanager
def open_review(
    inputs: Sequence[str] | None, options: ScanOptions, log: Callable[[str], None]
) -> Iterator[Review]:
    if options.state:
        if inputs or _is_scan_needed(options, log):
            scan(inputs, options)
        yield Review(options.state)
        return
    if not inputs:
        raise InputError("nothing to serve: name logs or a capture, or give --state")
    with tempfile.TemporaryDirectory(prefix="stoutflow-") as directory:
        scan(inputs, replace(options, state=Path(directory)))
        decisions = _get_decisions_directory(inputs)
        with suppress(StateBusyError), open_state(decisions):
            log(f"Decisions on these inputs are kept in {decisions}.")
        yield Review(Path(directory), decisions)


def _is_scan_needed(options: ScanOptions, log: Callable[[str], None]) -> bool:
    """Return whether the queue of a state that is given no logs must be rebuilt."""
    assert options.state
    with read_state(options.state) as store:
        has_rows = bool(store.list_files("flows", "names", "conversations"))
        made_by = describe_settings(load_settings(store, Scanner.load(options)))
        is_outdated = store.settings.get("queue_made_by") != made_by
    reading = options.reading
    has_options = any(
        (options.list_files(), options.lists, options.thresholds, reading.local, reading.asn)
    )
    try:
        with open_state(options.state):
            return has_rows and (has_options or is_outdated)
    except StateBusyError:
        if has_options:
            log("Another stoutflow is writing the state, so its options decide the findings.")
        return False


def _get_decisions_directory(inputs: Sequence[str]) -> Path:
    """Decisions outlive the temporary state, and are separate for each set of `inputs`."""
    home = os.environ.get("XDG_STATE_HOME") or Path("~/.local/state").expanduser()
    paths = repr(sorted(os.path.realpath(name) for name in inputs))
    return Path(home, "stoutflow", hashlib.sha256(paths.encode(errors="replace")).hexdigest()[:16])
