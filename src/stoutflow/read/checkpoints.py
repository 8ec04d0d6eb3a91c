"""Identifying a log by its content: its first bytes, and those before the offset reached in it."""

import hashlib
import time
from collections import Counter, defaultdict
from collections.abc import Callable

from pydantic import ConfigDict, NonNegativeInt

from stoutflow.files.stored import StoredModel

FINGERPRINT_BYTES = 4096  # a header and some dozens of rows
_EXPIRY_SECONDS = 7 * 86400  # for which a checkpoint outlives its log


class Checkpoint(StoredModel):
    """How far one log has been read."""

    model_config = ConfigDict(frozen=False)

    head_size: NonNegativeInt = 0
    head_digest: str = ""
    offset: NonNegativeInt = 0  # in bytes, after any decompression
    line: NonNegativeInt = 1
    tail_digest: str = ""  # of the bytes before `offset`, for logs that begin identically
    finished: str = ""  # the size and time of the file in which its end was last reached
    present: float = 0.0  # when a file last held it, by the wall clock
    source_id: NonNegativeInt = 0  # the `source` of its rows


class CheckpointIndex:
    """Indexes and updates a list of checkpoints, of which an archive has tens of thousands."""

    def __init__(self, checkpoints: list[Checkpoint]) -> None:
        self._checkpoints = checkpoints
        self._by_head = defaultdict[str, list[Checkpoint]](list)
        self._head_sizes = Counter[int]()
        for checkpoint in checkpoints:
            self._index(checkpoint)

    def find(
        self, head: bytes, stamp: str, read_tail: Callable[[int], bytes | None]
    ) -> Checkpoint | None:
        """`read_tail` returns the fingerprint bytes before an offset, or None beyond the end."""
        digests = (_compute_digest(head[:size]) for size in +self._head_sizes)
        candidates = [
            checkpoint for digest in digests for checkpoint in self._by_head.get(digest, ())
        ]
        if finished := next((c for c in candidates if c.finished == stamp), None):
            return finished
        longer = None
        for checkpoint in sorted(candidates, key=lambda checkpoint: -checkpoint.offset):
            if (tail := read_tail(checkpoint.offset)) is None:
                longer = (
                    checkpoint  # this file is an earlier copy of that log, or an incomplete one
                )
            elif checkpoint.tail_digest in ("", _compute_digest(tail)):
                return checkpoint
        return longer

    def advance(
        self, checkpoint: Checkpoint, head: bytes, tail: bytes, offset: int, line: int
    ) -> None:
        """Update `checkpoint`, and add it to the list if it is new."""
        if checkpoint.head_digest:
            self._unindex(checkpoint)
        else:
            self._checkpoints.append(checkpoint)
        checkpoint.head_size = min(offset, len(head), FINGERPRINT_BYTES)
        checkpoint.head_digest = _compute_digest(head[: checkpoint.head_size])
        checkpoint.tail_digest = _compute_digest(tail)
        checkpoint.offset, checkpoint.line, checkpoint.present = offset, line, time.time()
        self._index(checkpoint)

    def remove_expired(self) -> None:
        cutoff = time.time() - _EXPIRY_SECONDS
        for checkpoint in self._checkpoints:
            if checkpoint.present < cutoff:
                self._unindex(checkpoint)
        self._checkpoints[:] = (c for c in self._checkpoints if c.present >= cutoff)

    def _index(self, checkpoint: Checkpoint) -> None:
        self._by_head[checkpoint.head_digest].append(checkpoint)
        self._head_sizes[checkpoint.head_size] += 1

    def _unindex(self, checkpoint: Checkpoint) -> None:
        if others := [c for c in self._by_head.pop(checkpoint.head_digest) if c is not checkpoint]:
            self._by_head[checkpoint.head_digest] = others
        self._head_sizes[checkpoint.head_size] -= 1


def _compute_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
