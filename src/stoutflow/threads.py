"""Working on several parts at once. Polars and NumPy release the interpreter while they compute."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

# Each worker holds a part in memory, and Polars spreads large steps over all cores by itself.
THREAD_COUNT = min(os.process_cpu_count() or 1, 3)


def map_in_threads[Item, Result](
    work: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Like `map`, in order, taking no more items ahead than there are workers."""
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        yield from pool.map(work, items, buffersize=THREAD_COUNT)
