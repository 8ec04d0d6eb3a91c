"""A state's triage queue and decision log, which several processes may read and append to."""

import math
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from stoutflow.errors import InputError
from stoutflow.signals.core.finding import Finding
from stoutflow.state.documents import DocumentCodec
from stoutflow.state.store import StateStore, open_reader
from stoutflow.triage.decisions import Decision, Decisions, Scope, Verdict, scopes_of
from stoutflow.triage.queue import Queue, QueueEntry, build_queue
from stoutflow.triage.result import ScanReport

MAX_NOTE_LENGTH, MAX_NAME_LENGTH = 2000, 100
_QUEUES, _DECISIONS = DocumentCodec(Queue), DocumentCodec(Decision)


def load_decisions(store: StateStore) -> Decisions:
    rows = store.list_decisions()
    return Decisions(
        replace(_DECISIONS.decode(document, store.directory), number=n) for n, document in rows
    )


def save_queue(store: StateStore, report: ScanReport, has_indicators: bool) -> None:
    """It takes effect at the next commit."""
    history_start = min((file.first for file in store.list_files("conversations")), default=0)
    queue = build_queue(report, _load_queue(store), has_indicators, history_start)
    store.replace_queue(queue.made, _QUEUES.encode(queue))


def _load_queue(store: StateStore) -> Queue | None:
    document = store.get_queue()
    return _QUEUES.decode(document, store.directory) if document else None


@dataclass(frozen=True)
class DecisionInput:
    """An analyst's input for a decision."""

    verdict: Verdict
    scope: Scope = "finding"
    note: str = ""
    by: str = ""
    duration_seconds: float | None = None

    def create_decision(self, finding: Finding) -> Decision:
        if len(self.note) > MAX_NOTE_LENGTH or len(self.by) > MAX_NAME_LENGTH:
            raise InputError(
                f"a note may have {MAX_NOTE_LENGTH:,} characters, a name {MAX_NAME_LENGTH}"
            )
        if self.verdict != "harmless" and (self.scope != "finding" or self.duration_seconds):
            raise InputError("only a harmless decision has a scope or an expiry")
        if self.scope not in scopes_of(finding):
            raise InputError("this finding can only be judged by itself, with the scope `finding`")
        now, stored_finding = time.time(), replace(finding, timeline=(), plot=())
        note, by = (text.strip().encode(errors="replace").decode() for text in (self.note, self.by))
        return Decision(
            stored_finding,
            self.verdict,
            now,
            self.scope,
            note,
            by,
            self.duration_seconds and now + self.duration_seconds,
        )


@dataclass(frozen=True)
class Snapshot:
    """The queue and the decisions at one time."""

    queue: Queue | None  # None before the first scan
    decisions: Decisions
    version: str  # changes when either does

    @cached_property
    def entries(self) -> dict[str, QueueEntry]:
        """Map each finding id to its entry, with the status that the decisions give it."""
        entries = {}
        for entry in self.queue.entries if self.queue else ():
            if (status := self.decisions.status(entry.finding)) != entry.finding.status:
                entry = replace(entry, finding=replace(entry.finding, status=status))
            entries[entry.finding.id] = entry
        return entries

    def get_entry(self, finding_id: str) -> QueueEntry:
        if finding_id not in self.entries:
            raise InputError(f"the queue has no finding with the id {finding_id[:40]!r}")
        return self.entries[finding_id]

    def list_hidden_by(self, decision: Decision) -> list[QueueEntry]:
        visible = (e for e in self.entries.values() if e.finding.status != "harmless")
        return [
            entry
            for entry in visible
            if (entry.finding.status != "malicious" or entry.finding.id == decision.finding.id)
            and decision.covers(entry.finding)
        ]


class Review:
    """Decisions are stored in `state`, unless `decisions` names a directory that outlives it."""

    def __init__(self, state: Path, decisions: Path | None = None) -> None:
        self.state, self._decisions = state, decisions or state
        self._snapshot, self._lock = Snapshot(None, Decisions(), ""), threading.Lock()

    def get_snapshot(self) -> Snapshot:
        """Return the current snapshot, reloading only what has changed."""
        with (
            self._lock,
            open_reader(self.state, snapshot=False) as store,
            open_reader(self._decisions, snapshot=False) as log,
        ):
            queue, decisions = self._snapshot.queue, self._snapshot.decisions
            if store.get_queue_time() != (queue and queue.made):
                queue = _load_queue(store)
            expiry_times = (decision.until or math.inf for decision in decisions.standing.values())
            if (
                log.count_decisions() != len(decisions.log)
                or min(expiry_times, default=math.inf) <= time.time()
            ):
                decisions = load_decisions(log)
            version = f"{queue and queue.made} {len(decisions.log)} {len(decisions.standing)}"
            if version != self._snapshot.version:
                self._snapshot = Snapshot(queue, decisions, version)
            return self._snapshot

    def append_decisions(self, decisions: Sequence[Decision]) -> int:
        """Append them, so that no writer overwrites another. Return the last one's number."""
        with open_reader(self._decisions, snapshot=False) as log:
            return log.append_decisions(map(_DECISIONS.encode, decisions))

    def undo(self, number: int, by: str = "") -> None:
        decisions = self.get_snapshot().decisions
        decision = next((d for d in decisions.log if d.number == number and not d.undoes), None)
        if not decision:
            raise InputError(f"there is no decision number {number}")
        if number not in decisions.undone:
            reversal = DecisionInput("undecided", by=by).create_decision(decision.finding)
            self.append_decisions([replace(reversal, undoes=number)])
