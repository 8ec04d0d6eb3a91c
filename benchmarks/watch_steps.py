"""The CPU seconds of the scans of `watch`, as its state grows.

    watch_steps.py OFFICE

OFFICE is the output of office.py, which is synthetic. Its rows reach the watcher in steps of ten
minutes. It scans after each step of hours 1 and 23 of the first day, and of hour 23 of days 8 and
30 if OFFICE has them. The rows before such an hour are a backlog, whose cost is printed too: it
includes an analysis of the whole period, which `watch` also runs at least every six hours.
"""

import statistics
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import polars as pl
from timing import goal

from stoutflow.alerts.outbox import Outbox
from stoutflow.flows.ledger import Ledger
from stoutflow.flows.schema import END_SECONDS, START_SECONDS
from stoutflow.read.logs import Batch
from stoutflow.read.options import ReadOptions
from stoutflow.read.reader import LogReader, ReadStatus
from stoutflow.run.live.watcher import ReloadingScanner, Schedule, Watcher
from stoutflow.run.scanner import ScanOptions
from stoutflow.state.migration import open_state

STEPS_PER_HOUR = 6
STEPS_PER_DAY = 24 * STEPS_PER_HOUR


def read_steps(directory: Path) -> Iterator[list[Batch]]:
    """Yield a day's rows by the step in which a sensor would log them."""
    reader = LogReader(ReadOptions(names=True), ReadStatus(Ledger()))
    batches = [b for b in reader.read_inputs([directory]) if b.table != "mac_observations"]
    midnight = batches[0].rows.select(START_SECONDS.median()).item() // 86400 * 86400
    steps = defaultdict(list)
    for table, rows in batches:
        seconds = (END_SECONDS if table == "records" else START_SECONDS) - midnight
        step = (seconds * STEPS_PER_HOUR // 3600).cast(pl.Int32).clip(0, STEPS_PER_DAY - 1)
        parts = rows.sort(seconds).with_columns(step=step)
        for (index,), part in parts.partition_by("step", as_dict=True, include_key=False).items():
            steps[index].append(Batch(table, part))
    return (steps[index] for index in range(STEPS_PER_DAY))


def measure_hours(watcher: Watcher, directory: Path, hours: tuple[int, ...]) -> list[float]:
    """Add a day, and return the mean CPU seconds of the scans in each of `hours`."""

    def measure_scan() -> float:
        start = time.process_time()
        watcher.scan()
        return time.process_time() - start

    costs = defaultdict(list)
    for index, batches in enumerate(read_steps(directory)):
        hour, step = divmod(index, STEPS_PER_HOUR)
        if hour in hours and not step:
            print(f"{directory.name}, backlog before hour {hour}: {measure_scan():.2f} s")
        watcher.add(batches)
        if hour in hours:
            costs[hour].append(measure_scan())
        elif watcher.is_full:
            watcher.commit()
    for hour, seconds in costs.items():
        print(f"{directory.name}, hour {hour}:", *(f"{cost:.2f}" for cost in seconds))
    return list(map(statistics.mean, costs.values()))


def main(office: Path) -> None:
    days, options = sorted(path for path in office.iterdir() if path.is_dir()), ScanOptions()
    with open_state(None) as store:
        scanner, outbox = ReloadingScanner(options, threading.Event()), Outbox(store, {}, print)
        watcher = Watcher(store, outbox, scanner, options, Schedule(), print)
        watcher.commit = lambda: (watcher.write_buffers(), store.commit())
        early, late = measure_hours(watcher, days[0], (1, 23))
        goal("hour 23 / hour 1", late / early, 1.5)
        if len(days) >= 30:
            day_8, day_30 = (
                cost
                for number, day in enumerate(days[1:30], 2)
                for cost in measure_hours(watcher, day, (23,) * (number in (8, 30)))
            )
            goal("day 30 / day 8", day_30 / day_8, 1.25)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
