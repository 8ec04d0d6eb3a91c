"""Finding the events in the blocks of a Zeek or Suricata log.

Malformed events cost only names and give a warning. They change no record count and end no run.
"""

from collections.abc import Callable, Iterator
from functools import partial

import polars as pl

from stoutflow.errors import InputError
from stoutflow.flows.ledger import ReadContext
from stoutflow.formatting import format_count
from stoutflow.read.formats.suricata import SURICATA
from stoutflow.read.formats.suricata_events import parse_eve_events
from stoutflow.read.formats.zeek import ZEEK
from stoutflow.read.formats.zeek_events import EventJob, ZeekEventParser
from stoutflow.read.text import Block


class EventSearch:
    def __init__(self, format_name: str, head: str, context: ReadContext) -> None:
        self._context = context
        self._errors = context.fork()  # separate, because the record parser counts the same lines
        self._is_eve = format_name.startswith(SURICATA.name)
        self._zeek = (
            ZeekEventParser(head, context.name) if format_name.startswith(ZEEK.name) else None
        )

    @property
    def has_event_header(self) -> bool:
        return self._zeek is not None and self._zeek.has_event_header

    @property
    def has_name_header(self) -> bool:
        return self._zeek is not None and self._zeek.has_name_header

    @property
    def has_errors(self) -> bool:
        return self._errors.malformed_count > 0

    def plan(self, block: Block) -> Iterator[Callable[[], ReadContext]]:
        """Yield thread-safe jobs. Pass their results to `collect`."""
        jobs: list[EventJob] = list(self._zeek.split(block)) if self._zeek else []
        if self._is_eve:
            jobs.append(partial(parse_eve_events, block))
        return (partial(_run_job, job, self._context.fork()) for job in jobs)

    def collect(self, result: ReadContext) -> None:
        self._context.events += result.events
        self._context.ledger.merge_warnings(result.ledger)
        self._errors.malformed_count += result.malformed_count
        self._errors.first_error = self._errors.first_error or result.first_error

    def search(self, block: Block) -> None:
        for job in self.plan(block):
            self.collect(job())
        self.warn_of_errors()

    def warn_of_errors(self, *, with_count: bool = False) -> None:
        if self.has_errors:
            lines = format_count(self._errors.malformed_count, "damaged line")
            loss = f"no names from {lines}" if with_count else "some names are missing"
            self._context.warn(f"{loss}; {self._errors.first_error}")


def _run_job(job: EventJob, context: ReadContext) -> ReadContext:
    try:
        context.events.extend(job(context))
    except InputError as error:
        context.ledger.warn(f"names are missing: {error}")
    except pl.exceptions.PolarsError:
        context.ledger.warn(f"names are missing: {context.name} is damaged")
    return context
