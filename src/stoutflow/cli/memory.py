"""Tuning the C library's allocator, where it is glibc's."""

lazy import ctypes

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8


def reuse_freed_memory() -> None:
    """NumPy's large arrays otherwise go back to the system, and return as page faults."""
    _set(_MMAP_THRESHOLD, 32 << 20)
    _set(_TRIM_THRESHOLD, 128 << 20)


def share_one_arena() -> None:
    """With one for each thread, a long run's unused memory grows by 10 MB for each day's scan."""
    _set(_ARENA_MAX, 1)


def _set(parameter: int, value: int) -> None:
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(parameter, value)
