"""Bounded state per exporter: templates, boot times, sequence numbers and pending data sets."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from stoutflow.errors import InputError
from stoutflow.meter.netflow.protocol import DataSet, Field, Header, MalformedError, Template

_SEQUENCE_RANGE = 1 << 32
# A larger gap in either direction means that the exporter has restarted.
_MAX_SEQUENCE_GAP = 1 << 20
# Enough for about 8,000 typical templates and 16,000 domains.
MAX_TEMPLATE_BYTES, MAX_DOMAIN_BYTES, MAX_PENDING_BYTES = 64 << 20, 16 << 20, 64 << 20
_FIELD_BYTES = 100
# Twice the longest template refresh interval in use, which is half an hour.
PENDING_TIMEOUT_SECONDS = 3600
# A template is also stored under this port, for exporters that send from several.
_ANY_PORT = -1
_MAX_SAMPLER_COUNT = 16
_SNAPSHOT_VERSION = 1

DomainKey = tuple[int, int, int]  # port, version, domain
TemplateKey = tuple[int, int, int, int]  # and the template's id
_PendingKey = tuple[str, int, int, int]  # exporter, version, domain, id

# The share of a table that one exporter may fill, so that a flood evicts only its own entries.
_MAX_EXPORTER_SHARE = 1 / 4
# Python's approximate memory for an entry, its key, and an exporter with only that entry.
_ENTRY_OVERHEAD_BYTES = 1024


@dataclass(slots=True)
class _Partition[Key: Hashable, Value]:
    entries: OrderedDict[Key, tuple[Value, int]] = field(default_factory=OrderedDict)
    size: int = 0


class LruTable[Key: Hashable, Value]:
    """Entries by exporter and key, within `max_bytes`. The least recently used is evicted."""

    def __init__(self, max_bytes: int, on_evict: Callable[[str, Key, Value], None]) -> None:
        self._max_bytes, self._on_evict = max_bytes, on_evict
        self._partitions: OrderedDict[str, _Partition[Key, Value]] = OrderedDict()
        self._size = self._entry_count = 0

    def __len__(self) -> int:
        return self._entry_count

    def __iter__(self) -> Iterator[tuple[str, Key, Value]]:
        for exporter, partition in self._partitions.items():
            for key, (value, _) in partition.entries.items():
                yield exporter, key, value

    def get_entries(self, exporter: str) -> list[tuple[Key, Value]]:
        entries = self._partitions[exporter].entries.items() if exporter in self._partitions else ()
        return [(key, value) for key, (value, _) in entries]

    def get(self, exporter: str, key: Key) -> Value | None:
        partition = self._partitions.get(exporter)
        if partition is None or key not in partition.entries:
            return None
        self._partitions.move_to_end(exporter)
        partition.entries.move_to_end(key)
        return partition.entries[key][0]

    def put(self, exporter: str, key: Key, value: Value, size: int = 0) -> None:
        self.pop(exporter, key)
        partition = self._partitions.setdefault(exporter, _Partition())
        self._partitions.move_to_end(exporter)
        size += _ENTRY_OVERHEAD_BYTES
        partition.entries[key] = value, size
        partition.size += size
        self._size += size
        self._entry_count += 1
        while partition.size > self._max_bytes * _MAX_EXPORTER_SHARE:
            self._evict(exporter)
        while self._size > self._max_bytes:
            self._evict(next(iter(self._partitions)))

    def pop(self, exporter: str, key: Key) -> Value | None:
        partition = self._partitions.get(exporter)
        if partition is None or key not in partition.entries:
            return None
        value, size = partition.entries.pop(key)
        partition.size -= size
        self._size -= size
        self._entry_count -= 1
        if not partition.entries:
            del self._partitions[exporter]
        return value

    def _evict(self, exporter: str) -> None:
        key, (value, _) = next(iter(self._partitions[exporter].entries.items()))
        self.pop(exporter, key)
        self._on_evict(exporter, key, value)


@dataclass(slots=True)
class SequenceTracker:
    """Detects losses by sequence number, which counts datagrams in version 9, else records."""

    last: int | None = None
    increment: int | None = None  # what the last datagram adds; None while its template is missing
    restart_number: int | None = None

    def count_missed(self, number: int, increment: int | None) -> int:
        """Return the size of the gap before sequence `number`, or -1 if the datagram is late."""
        gap = 0
        if self.last is not None and self.increment is not None and number != self.restart_number:
            delta = (number - self.last + 2**31) % _SEQUENCE_RANGE - 2**31
            # Some exporters include a datagram's own records in its sequence number.
            if delta != increment and abs(delta) <= _MAX_SEQUENCE_GAP:
                gap = delta - self.increment
        if gap < 0:  # if the next datagram follows this one, the sequence has restarted
            self.restart_number = (number + (increment or 0)) % _SEQUENCE_RANGE
            return -1
        self.last, self.increment, self.restart_number = number, increment, None
        return gap


@dataclass(slots=True)
class Domain:
    boot_time_ms: int = 0  # since 1970
    sequence: SequenceTracker = field(default_factory=SequenceTracker)
    rate_by_sampler: dict[int, int] = field(default_factory=dict)

    def set_sampling_rate(self, sampler: int, rate: int) -> None:
        if sampler in self.rate_by_sampler or len(self.rate_by_sampler) < _MAX_SAMPLER_COUNT:
            self.rate_by_sampler[sampler] = rate

    def stabilize_clock(self, header: Header) -> Header:
        """Version 9 truncates its clock to seconds, which would shift each datagram's flows."""
        boot_time_ms = header.export_time_us // 1000 - header.uptime_ms
        if abs(boot_time_ms - self.boot_time_ms) >= 1000:
            self.boot_time_ms = max(0, boot_time_ms)
            return header
        return header._replace(export_time_us=(self.boot_time_ms + header.uptime_ms) * 1000)


class ExporterState:
    """Every table is bounded. Evictions are added to `counts`."""

    def __init__(self, counts: Counter[str]) -> None:
        self.templates: LruTable[TemplateKey, Template] = LruTable(
            MAX_TEMPLATE_BYTES,
            lambda _, key, __: counts.update(templates_evicted=key[0] != _ANY_PORT),
        )
        self.domains: LruTable[DomainKey, Domain] = LruTable(
            MAX_DOMAIN_BYTES, lambda *_: counts.update(domains_evicted=1)
        )
        self.pending: LruTable[int, tuple[_PendingKey, DataSet]] = LruTable(
            MAX_PENDING_BYTES, self._discard_set
        )
        self._counts, self._set_ids = counts, count()
        self._pending_ids: dict[_PendingKey, set[int]] = {}

    def get_domain(self, exporter: str, port: int, header: Header) -> Domain:
        key = (port, header.version, header.domain)
        if not (domain := self.domains.get(exporter, key)):
            self.domains.put(exporter, key, domain := Domain())
        return domain

    def get_template(self, exporter: str, key: TemplateKey) -> Template | None:
        exact = self.templates.get(exporter, key)
        return exact or self.templates.get(exporter, (_ANY_PORT, *key[1:]))

    def define_template(
        self, exporter: str, key: TemplateKey, fields: list[Field], is_options: bool
    ) -> None:
        template = self.get_template(exporter, key)
        if not template or (template.fields, template.is_options) != (tuple(fields), is_options):
            self._counts["templates_redefined"] += self.templates.get(exporter, key) is not None
            self.withdraw_template(exporter, key)  # even if the new template is malformed
            template = Template(fields, is_options)
        for port in (_ANY_PORT, key[0]):
            self.templates.put(exporter, (port, *key[1:]), template, _FIELD_BYTES * len(fields))

    def withdraw_template(self, exporter: str, key: TemplateKey) -> None:
        for port in (_ANY_PORT, key[0]):
            self.templates.pop(exporter, (port, *key[1:]))

    def withdraw_all(self, exporter: str, domain: DomainKey, is_options: bool) -> None:
        for key, template in self.templates.get_entries(exporter):
            if key[:3] == domain and template.is_options == is_options:
                self.withdraw_template(exporter, key)

    def buffer_set(self, exporter: str, template_id: int, data: DataSet) -> None:
        pending_key = (exporter, data.header.version, data.header.domain, template_id)
        set_id = next(self._set_ids)
        self._pending_ids.setdefault(pending_key, set()).add(set_id)
        self.pending.put(exporter, set_id, (pending_key, data), len(data.body))

    def release_sets(self, exporter: str, key: TemplateKey) -> list[DataSet]:
        """Remove and return the data sets that awaited template `key`, in order of arrival."""
        set_ids = sorted(self._pending_ids.pop((exporter, *key[1:]), ()))
        return [entry[1] for set_id in set_ids if (entry := self.pending.pop(exporter, set_id))]

    def expire(self, now: float) -> None:
        for exporter, set_id, entry in list(self.pending):
            if entry[1].arrival < now - PENDING_TIMEOUT_SECONDS:
                self.pending.pop(exporter, set_id)
                self._discard_set(exporter, set_id, entry)

    def _discard_set(self, _exporter: str, set_id: int, entry: tuple[_PendingKey, DataSet]) -> None:
        self._counts["sets_without_template"] += 1
        self._pending_ids[entry[0]].discard(set_id)
        if not self._pending_ids[entry[0]]:
            del self._pending_ids[entry[0]]

    def snapshot(self) -> dict[str, Any]:
        """Return templates, boot times and sampling rates as JSON-serializable data."""
        return {
            "version": _SNAPSHOT_VERSION,
            "templates": [
                [exporter, list(key), template.is_options, list(map(list, template.fields))]
                for exporter, key, template in self.templates
            ],
            "boots": [
                [name, list(key), d.boot_time_ms] for name, key, d in self.domains if d.boot_time_ms
            ],
            "samplers": [
                [name, list(key), sampler, rate]
                for name, key, domain in self.domains
                for sampler, rate in domain.rate_by_sampler.items()
            ],
        }

    def restore(self, data: Any) -> None:
        """Load a snapshot. Raises InputError, and changes nothing, if `data` is corrupt."""
        try:
            if data["version"] != _SNAPSHOT_VERSION:
                raise InputError("the saved NetFlow templates are of another version of stoutflow")
            templates: list[tuple[str, TemplateKey, Template]] = []
            for name, (*domain, template_id), is_options, fields in data["templates"]:
                fields = [(_validate_uint(e, 48), _validate_uint(size, 16)) for e, size in fields]
                template = Template(fields, bool(is_options))
                templates.append((str(name), (*_parse_key(*domain), int(template_id)), template))
            boots = [
                (str(name), _parse_key(*key), _validate_uint(time, 63))
                for name, key, time in data["boots"]
            ]
            samplers = [
                (str(name), _parse_key(*key), int(sampler), _validate_uint(rate, 32))
                for name, key, sampler, rate in data.get("samplers", ())
            ]
        except KeyError, TypeError, ValueError, OverflowError, MalformedError:
            raise InputError("the saved NetFlow templates are damaged") from None
        for exporter, key, template in templates:
            if not self.templates.get(exporter, key):  # a template received since is newer
                self.templates.put(exporter, key, template, _FIELD_BYTES * len(template.fields))
        for exporter, domain_key, boot_time_ms in boots:
            if not self.domains.get(exporter, domain_key):
                self.domains.put(exporter, domain_key, Domain(boot_time_ms))
        for exporter, domain_key, sampler, rate in samplers:
            if not (state := self.domains.get(exporter, domain_key)):
                self.domains.put(exporter, domain_key, state := Domain())
            state.set_sampling_rate(sampler, state.rate_by_sampler.get(sampler, rate))


def _parse_key(port: Any, version: Any, domain: Any) -> DomainKey:
    return int(port), int(version), int(domain)


def _validate_uint(number: Any, bit_count: int) -> int:
    if not isinstance(number, int) or not 0 <= number < 1 << bit_count:
        raise ValueError(f"expected an unsigned {bit_count}-bit integer, got {number!r}")
    return number
