"""The output queue. Lines are committed with the state that produced them, then delivered."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Literal

from stoutflow.alerts.delivery import Sink
from stoutflow.errors import InputError
from stoutflow.formatting import format_bytes, format_count
from stoutflow.state.manifest import Spool
from stoutflow.state.store import StateStore

Output = Literal["alerts", "flows"]

_MAX_PENDING_BYTES = 10**9  # for one output; above it the oldest lines are dropped and counted
_BACKOFF_FACTOR = 10  # times a failed attempt's duration, so that timeouts cannot stall the feeds
_DELIVERED_MARKER = b"\n"  # written over delivered lines, which needs no disk space


class Outbox:
    def __init__(
        self,
        store: StateStore,
        sinks: Mapping[Output, Sink],
        log: Callable[[str], None],
        log_notice: Callable[[str], None] | None = None,
    ) -> None:
        """`log` receives failures, and other messages too if `log_notice` is None."""
        if "flows" in sinks and sinks["flows"].alerts_only:
            raise InputError("only alerts go out as ECS or to a webhook: give --flows a file")
        self._store, self.sinks, self._log, self._log_notice = store, sinks, log, log_notice or log
        self._has_new_counts, self._overflowed = False, set[Output]()
        self.failed_outputs: set[Output] = set()
        self.is_stdout_closed = False  # no retry can succeed then
        self._retry_times: dict[Output, float] = {}

    @property
    def pending_outputs(self) -> set[Output]:
        """The outputs of this run that have pending lines, and have not requested a delay."""
        ready = {name for name, sink in self.sinks.items() if sink.not_before <= time.monotonic()}
        return {spool.output for spool in self._store.manifest.outbox} & ready

    def list_failures(self) -> list[str]:
        """Describe what happens to the undelivered lines, if there are any."""
        directory = self._store.directory
        retained = f"they wait in {directory} for the next run"
        outcome = "--state would have kept them" if self._store.is_temporary else retained
        outputs = " and ".join(sorted(self.failed_outputs))
        return [f"some {outputs} were not delivered: {outcome}"] if outputs else []

    def post(self, output: Output, lines: bytes) -> None:
        if not lines or output not in self.sinks:
            return
        spools = self._store.manifest.outbox
        pending = [spool for spool in spools if spool.output == output]
        offset = pending[-1].at + pending[-1].size if pending else self.sinks[output].size()
        size = len(self.sinks[output].converted(lines))  # as written to a file
        spools.append(Spool(file=self._store.add_spool(lines), output=output, size=size, at=offset))
        if sum(spool.size for spool in pending) > _MAX_PENDING_BYTES:
            spools.remove(pending[0])
            if output not in self._overflowed:
                self._overflowed.add(output)
                self._log(
                    f"over {format_bytes(_MAX_PENDING_BYTES)} of {output} wait; dropping the oldest"
                )
            self._store.increment_counter(f"{output}_dropped_bytes", pending[0].size)

    def deliver(self, is_last_attempt: bool = False) -> None:
        """Call only when the state is committed. What fails stays for the next call."""
        for output, sink in self.sinks.items():
            start_time = time.monotonic()
            if (
                start_time < max(self._retry_times.get(output, 0), sink.not_before)
                and not is_last_attempt
            ):
                continue
            spools = [spool for spool in self._store.manifest.outbox if spool.output == output]
            try:
                if sink.takes_all_at_once:
                    self._send_combined(output, spools)
                else:
                    for spool in spools:
                        self._send_spool(output, spool)
            except OSError as error:
                if output not in self.failed_outputs:
                    self._log(f"cannot write {output} to {sink.name}: {error.strerror or error}")
                self.failed_outputs.add(output)
                self.is_stdout_closed |= sink.name == "-" and isinstance(error, BrokenPipeError)
                self._retry_times[output] = start_time + _BACKOFF_FACTOR * (
                    time.monotonic() - start_time
                )
            else:
                if output in self.failed_outputs:
                    self._log(f"{sink.name} takes {output} again")
                self.failed_outputs.discard(output)
        if self._has_new_counts:
            self._has_new_counts = False
            with suppress(InputError):  # a full disk is for the next commit to report
                self._store.commit()  # this may be the run's last delivery

    def _send_spool(self, output: Output, spool: Spool) -> None:
        """The file itself records the delivery offset, so not even a kill repeats a batch."""
        batch_size, path = self.sinks[output].batch, self._store.directory / spool.file
        content = self._read_spool(spool)
        unsent = content.lstrip(_DELIVERED_MARKER)
        if batch_size:
            offset, lines = len(content) - len(unsent), unsent.splitlines(keepends=True)
            for start in range(0, len(lines), batch_size):
                self._append_lines(output, batch := b"".join(lines[start : start + batch_size]))
                with path.open("r+b") as file:
                    file.seek(offset)
                    offset += file.write(_DELIVERED_MARKER * len(batch))
        elif unsent:
            self._append_lines(output, unsent, spool.at)
        self._remove_spool(spool)

    def _send_combined(self, output: Output, spools: list[Spool]) -> None:
        self._append_lines(
            output, b"".join(self._read_spool(spool).lstrip(_DELIVERED_MARKER) for spool in spools)
        )
        for spool in spools:
            self._remove_spool(spool)

    def _append_lines(self, output: Output, lines: bytes, offset: int | None = None) -> None:
        sink = self.sinks[output]
        shortfall = sink.append(sink.converted(lines), offset)
        for name, count in shortfall._asdict().items():
            if count:
                self._store.increment_counter(f"{output}_{name}", count)
                self._has_new_counts = True
        if shortfall.held_back:
            suppressed = format_count(shortfall.held_back, "alert")
            self._log_notice(
                f"A flood of alerts: {sink.name} got the worst, and only a count of {suppressed}."
            )

    def _read_spool(self, spool: Spool) -> bytes:
        # The file's absence records its delivery until the next commit does.
        path = self._store.directory / spool.file
        return path.read_bytes() if path.exists() else b""

    def _remove_spool(self, spool: Spool) -> None:
        (self._store.directory / spool.file).unlink(missing_ok=True)
        self._store.manifest.outbox.remove(spool)
