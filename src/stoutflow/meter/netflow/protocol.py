"""The NetFlow and IPFIX wire formats: messages, information elements, templates and data sets."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from stoutflow.meter.jit import inlined, int64, kernel
from stoutflow.meter.layout import Bytes
from stoutflow.meter.links import read_be16

V5, V9, IPFIX = 5, 9, 10
MIN_DATA_SET_ID = 256

_HEADER_FORMATS = {
    V5: struct.Struct(">2xHIIIIHH"),
    V9: struct.Struct(">4xIIII"),
    IPFIX: struct.Struct(">2xHIII"),
}
_SET_HEADER = struct.Struct(">HH")
_V5_RECORD_BYTES = 48


class MalformedError(Exception):
    """The bytes are not a valid message or template."""


class Datagram(NamedTuple):
    address: str  # the exporter's
    port: int
    arrival: float  # seconds since 1970
    payload: bytes


class Header(NamedTuple):
    version: int
    domain: int  # version 5's engine, version 9's source id
    sequence: int
    export_time_us: int  # since 1970, by the exporter's clock
    uptime_ms: int = -1  # IPFIX has none
    sampling_rate: int = 0


def parse_message(payload: bytes) -> tuple[Header, list[tuple[int, bytes]]]:
    """Return the header, and each set's ID and body. Version 5's records form one data set.

    Raises MalformedError, rejecting the whole datagram, if its lengths are inconsistent.
    """
    version = int.from_bytes(payload[:2])
    header_format = _HEADER_FORMATS.get(version)
    if not header_format or len(payload) < header_format.size:
        raise MalformedError
    fields = header_format.unpack_from(payload)
    if version == V5:
        count, uptime, seconds, nanos, sequence, engine, sampling = fields
        if len(payload) != header_format.size + count * _V5_RECORD_BYTES:
            raise MalformedError
        time_us = seconds * 10**6 + nanos // 1000 % 10**6
        header = Header(V5, engine, sequence, time_us, uptime, sampling & 0x3FFF)
        return header, [(MIN_DATA_SET_ID, payload[header_format.size :])]
    if version == V9:  # exporters disagree on the meaning of `count`, so it is not checked
        uptime, seconds, sequence, domain = fields
    else:
        uptime, (length, seconds, sequence, domain) = -1, fields
        if length != len(payload):
            raise MalformedError
    return Header(version, domain, sequence, seconds * 10**6, uptime), _split_sets(
        payload, header_format.size
    )


def _split_sets(payload: bytes, offset: int) -> list[tuple[int, bytes]]:
    sets = []
    while offset + _SET_HEADER.size <= len(payload):
        set_id, length = _SET_HEADER.unpack_from(payload, offset)
        if length < _SET_HEADER.size or offset + length > len(payload):
            break
        sets.append((set_id, payload[offset + _SET_HEADER.size : offset + length]))
        offset += length
    if any(payload[offset:]):  # zeros are padding
        raise MalformedError
    return sets


# RFC 5103: under this enterprise number, an element describes the reverse direction.
REVERSE = 29305 << 16


class Slot(IntEnum):
    """A value of up to 64 bits that a record may hold, numbered from 0.

    A member lists its maximum size in bytes, then its IANA element IDs in order of preference.
    """

    max_bytes: int
    elements: tuple[int, ...]

    def __new__(cls, max_bytes: int = 0, *elements: int) -> Self:
        slot = int.__new__(cls, len(cls.__members__))
        slot._value_, slot.max_bytes, slot.elements = int(slot), max_bytes, elements
        return slot

    SRC4 = ()
    DST4 = ()
    SRC6_HIGH = ()
    SRC6_LOW = ()
    DST6_HIGH = ()
    DST6_LOW = ()
    NAT_SRC4 = ()
    NAT_DST4 = ()
    NAT_SRC6_HIGH = ()
    NAT_SRC6_LOW = ()
    NAT_DST6_HIGH = ()
    NAT_DST6_LOW = ()
    NAT_SRC_PORT = 2, 227, 40003  # those from 40001 are Cisco ASA's before version 9
    NAT_DST_PORT = 2, 228, 40004
    IP_VERSION = 1, 60
    PROTO = 1, 4
    SRC_PORT = 2, 7, 182, 180
    DST_PORT = 2, 11, 183, 181
    ICMP4 = 2, 32  # type * 256 + code
    ICMP6 = 2, 139
    REPLY_ICMP = 2, REVERSE | 32, REVERSE | 139
    ICMP4_TYPE = 1, 176
    ICMP4_CODE = 1, 177
    ICMP6_TYPE = 1, 178
    ICMP6_CODE = 1, 179
    # Delta, initiator, total, post-middlebox, and layer 2 counters.
    SRC_BYTES = 8, 1, 231, 85, 23, 352, 353
    DST_BYTES = 8, REVERSE | 1, 232, *(REVERSE | element for element in (85, 23, 352, 353))
    SRC_PACKETS = 8, 2, 298, 86, 24
    DST_PACKETS = 8, REVERSE | 2, 299, REVERSE | 86, REVERSE | 24
    # Elements 23 and 24 beside other counters: either duplicates of them, or the reverse direction.
    OUT_BYTES = ()
    OUT_PACKETS = ()
    SRC_FLAGS = 2, 6
    DST_FLAGS = 2, REVERSE | 6
    SRC_TOS = 1, 5
    DST_TOS = 1, REVERSE | 5
    START_SECONDS = 8, 150
    # The time of an event (322 to 325) substitutes for the end time.
    END_SECONDS = 8, 151, 322
    START_MILLIS = 8, 152
    END_MILLIS = 8, 153, 323
    START_NTP = 8, 156, 154
    END_NTP = 8, 157, 155, 325, 324
    START_DELTA = 4, 158  # microseconds before the export
    END_DELTA = 4, 159
    START_UPTIME = 4, 22  # milliseconds
    END_UPTIME = 4, 21
    BOOT_MILLIS = 8, 160
    DURATION_MILLIS = 4, 161
    DURATION_MICROS = 4, 162
    FIREWALL_EVENT = 1, 233, 40005
    FIREWALL_DETAIL = 2, 33002
    DIRECTION = 1, 61  # ingress or egress
    INTERFACE = 4, 10
    VLAN = 2, 58, 243
    SAMPLER = 8, 48, 302
    FLOW_ID = 8, 148
    SAMPLING_RATE = 4, 34, 50
    SAMPLING_INTERVAL = 4, 305  # packets sampled, before SAMPLING_SPACE are skipped
    SAMPLING_SPACE = 4, 306
    SAMPLE_SIZE = 4, 309  # packets sampled from each SAMPLE_POPULATION
    SAMPLE_POPULATION = 4, 310


# Element -> its only valid length, and its slots.
_ADDRESS_SLOTS = {
    8: (4, (Slot.SRC4,)),
    12: (4, (Slot.DST4,)),
    27: (16, (Slot.SRC6_HIGH, Slot.SRC6_LOW)),
    28: (16, (Slot.DST6_HIGH, Slot.DST6_LOW)),
    225: (4, (Slot.NAT_SRC4,)),
    226: (4, (Slot.NAT_DST4,)),
    40001: (4, (Slot.NAT_SRC4,)),
    40002: (4, (Slot.NAT_DST4,)),
    281: (16, (Slot.NAT_SRC6_HIGH, Slot.NAT_SRC6_LOW)),
    282: (16, (Slot.NAT_DST6_HIGH, Slot.NAT_DST6_LOW)),
}
INITIATOR_BYTES = 231  # of payload
FRAME_BYTES, TOTAL_BYTES = (352, 353), (85, 353)
_OUT_COUNTERS = {23: Slot.OUT_BYTES, 24: Slot.OUT_PACKETS}
# The elements of one IP header and its transport header.
_IPV4_ELEMENTS, _IPV6_ELEMENTS, _PROTOCOL = (8, 12), (27, 28), 4
_HEADER_ELEMENTS = (
    *_IPV4_ELEMENTS,
    *_IPV6_ELEMENTS,
    _PROTOCOL,
    5,
    6,
    7,
    11,
    32,
    60,
    139,
    *range(176, 184),
)
_EVENT_TIMES = range(322, 326)
_END_TIMES = (21, 151, 153, 155, 157, 159, 161, 162)

IntArray = NDArray[np.int64]
Mask = NDArray[np.bool_]


def to_bitmask(*slots: Slot) -> int:
    return sum(1 << slot for slot in set(slots))


class SlotValues:
    """The slot values of a batch of records. An absent slot is zero."""

    def __init__(self, table: IntArray, slot_mask: IntArray) -> None:
        self._table, self._slot_masks = table, slot_mask

    def __getitem__(self, slot: Slot) -> IntArray:
        return np.asarray(self._table[slot])

    def copy(self, source: Slot, target: Slot, mask: Mask) -> None:
        mask = mask & self.has(source)
        self._table[target, mask] = self._table[source, mask]
        self._slot_masks[mask] |= to_bitmask(target)

    def has(self, *slots: Slot) -> Mask:
        """Return a mask of the records that have any of `slots`."""
        return np.asarray(self._slot_masks & to_bitmask(*slots) != 0)


Field = tuple[int, int]  # (enterprise << 16 | element, bytes)

# The widest templates in use have about a hundred fields.
MAX_FIELD_COUNT = 512
_ALIGNMENT = 4
Plan = NDArray[np.int32]  # a row of (bytes, slot) for each field

VARIABLE = 0xFFFF
_UNUSED = -1


class Template:
    """`bytes_element` is the ID of the element that fills SRC_BYTES.

    `reply_votes` and `has_icmp_types` accumulate over the records decoded so far.
    """

    def __init__(self, fields: Sequence[Field], is_options: bool = False) -> None:
        self.fields, self.is_options = tuple(fields), is_options
        self.is_variable = any(length == VARIABLE for _, length in fields)
        self.min_record_size = sum(1 if length == VARIABLE else length for _, length in fields)
        if not self.min_record_size or len(fields) > MAX_FIELD_COUNT:
            raise MalformedError
        slots = _assign_slots(fields)
        steps: list[tuple[int, int]] = []
        for index, (_, length) in enumerate(fields):
            if index in slots:
                steps += [(length // len(slots[index]), slot) for slot in slots[index]]
            elif length:
                steps.append((length, _UNUSED))
        self.plan = np.array(steps, np.int32)
        self.slot_mask = to_bitmask(*(slot for group in slots.values() for slot in group))
        self.has_initiator_counters = any(element == INITIATOR_BYTES for element, _ in fields)
        counters = (fields[index][0] for index in slots if slots[index] == (Slot.SRC_BYTES,))
        self.bytes_element = next(counters, 0)
        self.reply_votes, self.has_icmp_types = 0.0, False

    @property
    def is_flow(self) -> bool:
        return any(self.slot_mask & slots == slots for slots in (_IPV4_SLOTS, _IPV6_SLOTS))

    def count_records(self, body: bytes) -> int | None:
        """Return the number of records in a data set, or None if it does not fit this template."""
        if self.is_variable:
            count, used = _measure_records(np.frombuffer(body, np.uint8), self.plan)
        else:
            count = len(body) // self.min_record_size
            used = count * self.min_record_size
        # Some exporters do not zero a set's alignment padding.
        return count if len(body) - used < _ALIGNMENT or not any(body[used:]) else None


_IPV4_SLOTS = to_bitmask(Slot.SRC4, Slot.DST4, Slot.PROTO)
_IPV6_SLOTS = to_bitmask(Slot.SRC6_LOW, Slot.DST6_LOW, Slot.PROTO)
_SLOT_BY_ELEMENT = {
    element: (slot, rank) for slot in Slot for rank, element in enumerate(slot.elements)
}


def _assign_slots(fields: Sequence[Field]) -> dict[int, tuple[Slot, ...]]:
    best: dict[tuple[Slot, ...], tuple[int, int]] = {}
    has_end_time = any(element in _END_TIMES for element, _ in fields)
    ignored = _find_ignored_header([element for element, _ in fields])
    for index, (element, length) in enumerate(fields):
        if index in ignored:
            continue
        if element in _ADDRESS_SLOTS and length == _ADDRESS_SLOTS[element][0]:
            best.setdefault(_ADDRESS_SLOTS[element][1], (0, index))
        elif element in _SLOT_BY_ELEMENT and not (has_end_time and element in _EVENT_TIMES):
            slot, rank = _SLOT_BY_ELEMENT[element]
            if 0 < length <= slot.max_bytes:
                best[slot,] = min(best.get((slot,), (rank, index)), (rank, index))
    slots = {index: slots for slots, (_, index) in best.items()}
    for index, (element, length) in enumerate(fields):
        if element in _OUT_COUNTERS and 0 < length <= Slot.SRC_BYTES.max_bytes:
            slots.setdefault(index, (_OUT_COUNTERS[element],))
    return slots


def _find_ignored_header(elements: list[int]) -> set[int]:
    """Return the field indices to ignore in a template with both outer and inner headers.

    The outer header is used, unless only the inner one has a protocol.
    """
    indices = [i for i, element in enumerate(elements) if element in _HEADER_ELEMENTS]
    repeats = [i for i in indices if elements.index(elements[i]) < i]
    if not any(elements[i] in (*_IPV4_ELEMENTS, *_IPV6_ELEMENTS, _PROTOCOL) for i in repeats):
        return set()
    # An inner header of the other family repeats no address.
    families = [
        [i for i in indices if elements[i] in pair] for pair in (_IPV4_ELEMENTS, _IPV6_ELEMENTS)
    ]
    inner_family = max(families) if all(len(family) == 2 for family in families) else []
    inner_start = min(repeats + inner_family)
    unique = [i for i in indices if i >= inner_start and elements.count(elements[i]) == 1]
    inner = {*repeats, *inner_family, *unique}
    if any(elements[i] == _PROTOCOL for i in unique):
        return set(indices) - inner
    return inner


def parse_templates(
    version: int, is_options: bool, body: bytes
) -> Iterator[tuple[int, list[Field]]]:
    """Yield the ID and fields of each template in a set. A withdrawal has no fields."""
    offset = 0
    try:
        while len(body) - offset >= _ALIGNMENT:
            template_id, field_count = struct.unpack_from(">HH", body, offset)
            if not template_id and not any(body[offset:]):
                return
            offset, scope_count = offset + 4, 0
            if is_options and version != IPFIX:  # version 9 gives both lengths in bytes
                scope_count = field_count // 4
                field_count = scope_count + struct.unpack_from(">H", body, offset)[0] // 4
            offset += 2 * (is_options and (field_count > 0 or version != IPFIX))
            withdraws_all = version == IPFIX and not field_count and template_id == 2 + is_options
            if template_id < MIN_DATA_SET_ID and not withdraws_all:
                raise MalformedError
            fields = []
            for index in range(field_count):
                element, length = struct.unpack_from(">HH", body, offset)
                offset += 4
                if version == IPFIX and element & 0x8000:
                    element = struct.unpack_from(">I", body, offset)[0] << 16 | element & 0x7FFF
                    offset += 4
                # Version 9 scopes have their own numbering.
                fields.append((0 if index < scope_count else element, length))
            yield template_id, fields
    except struct.error:
        raise MalformedError from None


# Version 5 has one layout. Element 0 is reserved, and marks unused bytes.
V5_TEMPLATE = Template(
    [(8, 4), (12, 4), (0, 8), (2, 4), (1, 4), (22, 4), (21, 4), (7, 2), (11, 2), (0, 1), (6, 1),
     (4, 1), (5, 1), (0, 8)]
)  # fmt: skip


@inlined
def _find_field_end(data: Bytes, offset: int, length: int) -> int:
    """Return the end of the field at `offset`, which exceeds `len(data)` if it is truncated."""
    if length != VARIABLE:
        return offset + length
    if offset >= len(data):
        return offset + 1
    if data[offset] < 255:
        return offset + 1 + int64(data[offset])
    if offset + 3 > len(data):
        return offset + 3
    return offset + 3 + read_be16(data, offset + 1)


@kernel
def _measure_records(data: Bytes, plan: Plan) -> tuple[int, int]:
    """Return the number of complete records in a set, and their size in bytes."""
    count = used = 0
    while True:
        offset = used
        for field in range(len(plan)):
            offset = _find_field_end(data, offset, int64(plan[field, 0]))
            if offset > len(data):
                return count, used
        count, used = count + 1, offset


@kernel
def _extract_slots(data: Bytes, sets: IntArray, plans: Plan, table: IntArray) -> None:
    """Fill one column of `table` per record. A set is (offset, record count, plan start, end)."""
    record = 0
    for set_index in range(len(sets)):
        offset = sets[set_index, 0]
        for _ in range(sets[set_index, 1]):
            for field in range(sets[set_index, 2], sets[set_index, 3]):
                end = _find_field_end(data, offset, int64(plans[field, 0]))
                if plans[field, 1] != _UNUSED:
                    value = 0
                    for index in range(offset, end):
                        value = value << 8 | int64(data[index])
                    table[plans[field, 1], record] = value
                offset = end
            record += 1


class DataSet(NamedTuple):
    port: int
    arrival: float
    header: Header
    body: bytes


class MatchedSet(NamedTuple):
    """A data set with its template."""

    data: DataSet
    template: Template
    record_count: int
    boot_time_ms: int = 0  # since 1970, if known from the exporter's options
    observer: int = 0  # a checksum of the exporter and its domain
    rate_by_sampler: Mapping[int, int] = {}  # from the exporter's options


def repeat_per_record(batch: Sequence[MatchedSet], values: Sequence[int]) -> IntArray:
    """Repeat each set's entry of `values` for each of its records."""
    return np.repeat(np.array(values, np.int64), [item.record_count for item in batch])


def extract_values(batch: Sequence[MatchedSet]) -> SlotValues:
    templates = list({item.template: None for item in batch})
    ends = np.cumsum([len(template.plan) for template in templates]).tolist()
    plan_ranges = {t: (end - len(t.plan), end) for t, end in zip(templates, ends, strict=True)}
    rows, offset = [], 0
    for item in batch:
        rows.append((offset, item.record_count, *plan_ranges[item.template]))
        offset += len(item.data.body)
    slot_masks = repeat_per_record(batch, [item.template.slot_mask for item in batch])
    table = np.zeros((len(Slot), len(slot_masks)), np.int64)
    data = np.frombuffer(b"".join(item.data.body for item in batch), np.uint8)
    _extract_slots(
        data, np.array(rows, np.int64), np.concatenate([t.plan for t in templates]), table
    )
    return SlotValues(table, slot_masks)
