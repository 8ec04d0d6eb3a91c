"""Progress on stderr, for long work on a terminal only."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
lazy from rich.progress import (
    BarColumn,
    Progress,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
)

from stoutflow import progress
from stoutflow.report.text import plain

# A bar that comes and goes within a second is only a flicker.
QUIET_SECONDS = 1.0


@contextmanager
def show_progress(
    console: Console | None = None, *, after: float = QUIET_SECONDS
) -> Iterator[progress.Progress]:
    """Yield a callback that takes (stage, done, total or None). The bar leaves no trace."""
    console = console or Console(stderr=True)
    # Rich takes FORCE_COLOR for a terminal, which would fill a CI log with redrawn bars.
    if not (console.file.isatty() and console.is_interactive):
        yield progress.no_progress
        return
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,  # results must stay on stdout
        refresh_per_second=4,
    )
    task, shown = bar.add_task("Starting", total=None), None

    def update(stage: str, done: int, total: int | None) -> None:
        nonlocal task, shown
        if shown != (stage, total):  # Rich cannot take a task's total away again
            bar.remove_task(task)
            task, shown = bar.add_task(plain(stage), total=total, completed=done), (stage, total)
        bar.update(task, completed=done)

    # A timer, because one long step may make no calls at all.
    timer = threading.Timer(after, bar.start)
    timer.start()
    try:
        yield update
    finally:
        timer.cancel()
        timer.join()
        if bar.live.is_started:
            bar.stop()
