"""Stateful decoding of exporters' datagrams, with data sets converted in batches."""

import math
import zlib
from collections import Counter
from collections.abc import Iterable

import polars as pl

from stoutflow.flows.ledger import Ledger
from stoutflow.flows.schema import RECORD_SCHEMA
from stoutflow.meter.netflow import protocol, records
from stoutflow.meter.netflow.exporters import DomainKey, ExporterState
from stoutflow.meter.netflow.protocol import (
    IPFIX,
    V9,
    Datagram,
    DataSet,
    Header,
    MalformedError,
    MatchedSet,
    Slot,
    Template,
)

_BATCH_RECORDS = 1 << 15
_EXPIRY_INTERVAL_SECONDS = 60
# (Version, set id) of the sets that hold templates -> whether they are options templates.
_TEMPLATE_SETS = {(V9, 0): False, (V9, 1): True, (IPFIX, 2): False, (IPFIX, 3): True}
_SETTING_SLOTS = protocol.to_bitmask(
    Slot.BOOT_MILLIS, Slot.SAMPLING_RATE, Slot.SAMPLING_INTERVAL, Slot.SAMPLE_POPULATION
)

# Count -> the ledger's reason, and whether it means corrupt input.
_SKIP_REASONS = {
    "datagrams_malformed": ("datagram is not well-formed NetFlow v5, v9 or IPFIX", True),
    "templates_malformed": ("set of templates is malformed", True),
    "sets_not_fitting": ("set of records does not fit its template", True),
    "sets_without_template": ("set of records whose template never came", True),
    "records_absurd": ("record has an impossible count of bytes or packets", True),
    "records_not_flows": ("record lacks addresses or a protocol", False),
}
_WARNINGS = {
    "records_dated_by_export": "some NetFlow records have no usable time, and are dated by export",
    "sequence_gaps": "NetFlow sequence numbers have gaps: some exported flows did not arrive",
    "templates_evicted": "there were too many NetFlow templates, so the least used were dropped",
}
_OTHER_COUNTS = (
    "datagrams", "records", "option_records", "datagrams_missed", "records_missed",
    "datagrams_late", "templates_redefined", "templates_withdrawn", "domains_evicted",
    "sampling_rate",
)  # fmt: skip


class Decoder:
    """Holds the templates of any number of exporters, in bounded memory."""

    def __init__(self) -> None:
        self._counts = Counter(dict.fromkeys((*_OTHER_COUNTS, *_SKIP_REASONS, *_WARNINGS), 0))
        self._reported_counts = self._counts.copy()
        self.exporters = ExporterState(self._counts)
        self._batch: list[MatchedSet] = []
        self._frames: list[pl.DataFrame] = []
        self._batch_record_count, self._last_expiry, self._sampling_warning = 0, 0.0, ""

    def decode(self, datagrams: Iterable[Datagram], ledger: Ledger) -> pl.DataFrame:
        """Return records in RECORD_SCHEMA. `ledger` counts skipped records, but not used ones."""
        for datagram in datagrams:
            self._counts["datagrams"] += 1
            if abs(datagram.arrival - self._last_expiry) > _EXPIRY_INTERVAL_SECONDS:
                self._last_expiry = datagram.arrival
                self.exporters.expire(datagram.arrival)
            try:
                self._process_message(datagram, *protocol.parse_message(datagram.payload))
            except MalformedError:
                self._counts["datagrams_malformed"] += 1
        self._flush()
        self._report_counts(ledger)
        frames, self._frames = self._frames, []
        return pl.concat(frames) if frames else pl.DataFrame(schema=RECORD_SCHEMA)

    def finish(self, ledger: Ledger) -> None:
        """Count the data sets that still await a template as skipped."""
        self.exporters.expire(math.inf)
        self._report_counts(ledger)

    def counts(self) -> dict[str, int]:
        """Return totals, except that `sets_held` is current and `sampling_rate` is the maximum."""
        return {**self._counts, "sets_held": len(self.exporters.pending)}

    def _process_message(
        self, datagram: Datagram, header: Header, sets: list[tuple[int, bytes]]
    ) -> None:
        exporter, port, arrival, _ = datagram
        domain_key = (port, header.version, header.domain)
        state = self.exporters.get_domain(exporter, port, header)
        if header.version == V9:
            header = state.stabilize_clock(header)
        record_counts: list[int | None] = []
        cleared: set[bool] = set()
        for set_id, body in sets:
            if set_id >= protocol.MIN_DATA_SET_ID:
                data = DataSet(port, arrival, header, body)
                template: Template | None = protocol.V5_TEMPLATE
                if header.version != protocol.V5:
                    template = self.exporters.get_template(exporter, (*domain_key, set_id))
                if template:
                    record_counts.append(self._process_data_set(exporter, data, template))
                else:
                    self.exporters.buffer_set(exporter, set_id, data)
                    record_counts.append(None)
            elif (is_options := _TEMPLATE_SETS.get((header.version, set_id))) is not None:
                try:
                    self._process_templates(exporter, domain_key, is_options, body, cleared)
                except MalformedError:
                    self._counts["templates_malformed"] += 1
        record_count = None if None in record_counts else sum(filter(None, record_counts))
        unit, increment = ("datagrams", 1) if header.version == V9 else ("records", record_count)
        if (missed_count := state.sequence.count_missed(header.sequence, increment)) < 0:
            self._counts["datagrams_late"] += 1
        elif missed_count:
            self._counts.update({"sequence_gaps": 1, f"{unit}_missed": missed_count})

    def _process_templates(
        self,
        exporter: str,
        domain_key: DomainKey,
        is_options: bool,
        body: bytes,
        cleared: set[bool],
    ) -> None:
        for template_id, fields in protocol.parse_templates(domain_key[1], is_options, body):
            key = (*domain_key, template_id)
            self._counts["templates_withdrawn"] += not fields
            if fields:
                self.exporters.define_template(exporter, key, fields, is_options)
                for data in self.exporters.release_sets(exporter, key):
                    if template := self.exporters.get_template(exporter, key):
                        self._process_data_set(exporter, data, template)
            elif template_id >= protocol.MIN_DATA_SET_ID:
                self.exporters.withdraw_template(exporter, key)
            elif is_options not in cleared:  # once per datagram, as it scans all templates
                cleared.add(is_options)
                self.exporters.withdraw_all(exporter, domain_key, is_options)

    def _process_data_set(self, exporter: str, data: DataSet, template: Template) -> int | None:
        """Add a data set to the batch, or apply its options. Return its record count."""
        record_count = template.count_records(data.body)
        if record_count is None:
            self._counts["sets_not_fitting"] += 1
        if not record_count:
            return record_count
        domain = self.exporters.get_domain(exporter, data.port, data.header)
        if template.is_flow and not template.is_options:
            observer = zlib.crc32(f"{exporter} {data.header.domain}".encode())
            matched = MatchedSet(
                data, template, record_count, domain.boot_time_ms, observer, domain.rate_by_sampler
            )
            self._batch.append(matched)
            self._batch_record_count += record_count
            if self._batch_record_count >= _BATCH_RECORDS:
                self._flush()
            return record_count
        count_name = "option_records" if template.is_options else "records_not_flows"
        self._counts[count_name] += record_count
        if template.slot_mask & _SETTING_SLOTS:
            values = protocol.extract_values([MatchedSet(data, template, record_count)])
            domain.boot_time_ms = max(0, int(values[Slot.BOOT_MILLIS][-1])) or domain.boot_time_ms
            rates = records.get_stated_rates(values).tolist()
            for sampler, rate in zip(values[Slot.SAMPLER].tolist(), rates, strict=True):
                if rate:
                    domain.set_sampling_rate(sampler, rate)
            self._record_sampling_rate(max(rates))
        return record_count

    def _flush(self) -> None:
        batch, self._batch, self._batch_record_count = self._batch, [], 0
        if not batch:
            return
        values = protocol.extract_values(batch)
        start, duration, is_estimated = records.compute_times(batch, values)
        frame = records.build_records(batch, values, start, duration)
        is_empty = records.has_no_address(values)
        is_invalid = records.has_invalid_counters(values) & ~is_empty
        is_usable = ~is_empty & ~is_invalid
        self._frames.append(frame.filter(is_usable))
        self._record_sampling_rate(frame.select(pl.max("sampling")).item() or 0)
        self._counts.update(
            records=int(is_usable.sum()),
            records_not_flows=int(is_empty.sum()),
            records_absurd=int(is_invalid.sum()),
            records_dated_by_export=int((is_estimated & is_usable).sum()),
        )

    def _record_sampling_rate(self, rate: int) -> None:
        if rate > max(1, self._counts["sampling_rate"]):
            self._counts["sampling_rate"] = rate
            # Formatted once, so that the number of distinct warnings is bounded.
            self._sampling_warning = self._sampling_warning or (
                f"an exporter samples 1 packet in {rate:,}: its counts are scaled up, "
                "and most short flows, such as beacons, are missing"
            )

    def _report_counts(self, ledger: Ledger) -> None:
        deltas, self._reported_counts = self._counts - self._reported_counts, self._counts.copy()
        for name, (reason, damaged) in _SKIP_REASONS.items():
            ledger.skip(reason, deltas[name], damaged=damaged)
        for name, message in _WARNINGS.items():
            if deltas[name]:
                ledger.warn(message)
        if deltas["sampling_rate"]:
            ledger.warn(self._sampling_warning)
