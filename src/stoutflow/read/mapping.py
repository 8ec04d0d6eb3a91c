"""Maps the columns of a generic table to flow fields, by common names or by configuration."""

import difflib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial

import polars as pl

from stoutflow.errors import InputError
from stoutflow.flows.ledger import ReadContext
from stoutflow.flows.schema import FLOW_SCHEMA, MAX_COUNT, TIME
from stoutflow.read.columns import RawColumns, map_distinct_values, matches_majority, select_where
from stoutflow.read.delimited import LINE, normalize_column_name
from stoutflow.read.format import Columns, TextFormat
from stoutflow.read.formats.native import NATIVE, read_non_time_columns
from stoutflow.read.labels import add_label_columns
from stoutflow.read.sessions import (
    DENY_PATTERN,
    read_endpoints,
    record_combined_bytes,
    record_coverage_gap,
    record_missing_sizes,
)
from stoutflow.read.syslog import read_log_times, subtract_seconds
from stoutflow.read.timestamps import MAX_TIME, MIN_TIME, localize_times, read_times
from stoutflow.read.transport import is_unknown_protocol, parse_flag_letters, parse_protocol

SECONDS_PER_UNIT = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0}
BYTES_PER_UNIT = {"bits": 1 / 8, "B": 1, "kB": 1e3, "KiB": 1 << 10, "MB": 1e6, "MiB": 1 << 20}
_UNIT_CHOICES = dict.fromkeys(("time_unit", "duration_unit"), SECONDS_PER_UNIT)
_UNIT_CHOICES["bytes_unit"] = BYTES_PER_UNIT
_UNIT_SUFFIXES = {
    "ns": "ns|nsecs?|nanos|nanoseconds",
    "us": "us|usecs?|micros|microseconds",
    "ms": "ms|msecs?|millis|milliseconds",
    "s": "s|secs?|seconds",
    "min": "mins?|minutes",
}
_UNIT = f"(?:in)?({'|'.join(_UNIT_SUFFIXES.values())})?"
_SRC, _DST = "(src|source|orig|client|from)", "(dst|dest|destination|resp|server|to)"
_IP, _BYTES, _PACKETS = "(ip(v?[46])?(addr(ess)?)?|addr(ess)?)", "(bytes|octets)", "(packets|pkts)"
_TIME_SUFFIX = f"(utc)?{_UNIT}"


def _build_counter_patterns(unit: str) -> dict[str, tuple[str, ...]]:
    """The source's traffic is "in" as a NetFlow prefix, but "out" as a SIEM suffix."""
    count, received = _BYTES if unit == "bytes" else _PACKETS, "received|rcvd|recv"
    src_prefix, src_suffix = f"{_SRC}|s|sent|fwd|tx|up(load)?|in", f"sent|out|up|toserver|{_SRC}"
    dst_prefix = f"{_DST}|d|{received}|bwd|rx|down(load)?|out"
    return {
        f"src_{unit}": (f"({src_prefix}){count}", f"{count}({src_suffix})"),
        f"dst_{unit}": (f"({dst_prefix}){count}", f"{count}({received}|in|down|toclient|{_DST})"),
    }


# Regexes for lowercase names without punctuation, in order of decreasing confidence.
_NAME_PATTERNS = {
    "start": (
        f"(flow|session)?(start|begin|first)(ed|seen|switched)?(at|time(stamp)?|date(time)?)?{_TIME_SUFFIX}",
        f"(ts|s?time(stamp)?|datetime|eventtime|timegenerated|epoch){_TIME_SUFFIX}",
        "date",
    ),
    "date": ("date",),
    "end": (f"(flow|session)?(end|stop|last)(ed|seen|switched)?(at|time(stamp)?)?{_TIME_SUFFIX}",),
    "duration": (f"(flow|session)?(duration|dur|elapsed(time)?){_UNIT}",),
    "src_ip": (f"(ip(v?[46])?)?{_SRC}{_IP}|s(ip|addr)|ipsrc", "sa|src|client|srchost", "source"),
    "dst_ip": (f"(ip(v?[46])?)?{_DST}{_IP}|d(ip|addr)|ipdst", "da|de?st|server|dsthost", _DST),
    "src_port": (f"(l4)?{_SRC}(transport)?port|sport|spt|sp|portsrc",),
    "dst_port": (f"(l4)?{_DST}(transport)?port|dport|dpt|dp|portdst", "port"),
    "proto": ("(network)?transport|(ip|l4)proto(col)?", "proto(col)?(name|number|id(entifier)?)?"),
    **_build_counter_patterns("bytes"),
    **_build_counter_patterns("packets"),
    "bytes": (f"(tot(al)?|num|n)?{_BYTES}(total)?|bytecount|octetdeltacount",),
    "packets": (f"(tot(al)?|num|n)?{_PACKETS}(total)?|packet(delta)?count",),
    "flags": ("tcpflags",),
    "action": ("action|verdict|disposition",),
    "label": ("label",),
    "family": ("family",),
}
_REQUIRED_FIELDS = {"start": "time", "src_ip": "source address", "dst_ip": "destination address"}
LABEL_SETTINGS = ("label", "family")  # valid for every format, so they do not select mapping
UNIT_SETTINGS = (*_UNIT_CHOICES, "time_format")
_ALL_SETTINGS = (*_NAME_PATTERNS, *UNIT_SETTINGS, "benign", "aws_format")


def check_settings(settings: Mapping[str, object]) -> None:
    for key, value in settings.items():
        if key not in _ALL_SETTINGS:
            suggestions = difflib.get_close_matches(key, _ALL_SETTINGS, n=1) or _ALL_SETTINGS
            raise InputError(f"[columns] has no key {key!r}; use {', '.join(suggestions)}")
        if not isinstance(value, str) or not value:
            raise InputError(f"{key} under [columns] must be text in quotes")
        if (choices := _UNIT_CHOICES.get(key)) and value not in choices:
            raise InputError(f"{key} under [columns] must be one of {', '.join(choices)}")


def find_columns(
    names: Collection[str], given: Mapping[str, str], *, only_given: bool = False
) -> dict[str, str]:
    """Map flow fields to column `names`. Return {} unless a time and both addresses are found.

    The `given` settings apply only to a table that has every column that they name.
    """
    mapping = match_columns(names, given)
    if only_given and not _select_applicable(names, given).keys() - set(LABEL_SETTINGS):
        return {}
    return mapping if not _find_missing_fields(mapping) else {}


def describe_missing_columns(names: Collection[str], context: ReadContext) -> str:
    if absent := find_absent_columns(names, context.columns):
        return f"it has no column {absent[0]!r}, which the configuration names under [columns]"
    missing = _find_missing_fields(match_columns(names, context.columns)) or list(_REQUIRED_FIELDS)
    return (
        f"no column is known as its {' or '.join(_REQUIRED_FIELDS[key] for key in missing)}:"
        f" give {', '.join(missing)} under [columns] in the configuration"
    )


def find_absent_columns(names: Collection[str], settings: Mapping[str, str]) -> list[str]:
    normalized = set(map(_strip_punctuation, names))
    configured = _select_column_settings(settings).values()
    return [name for name in configured if _strip_punctuation(name) not in normalized]


def parse_time_unit(name: str) -> str | None:
    """Return the time unit that ends a column name, as in `duration_ms` or `Elapsed (sec)`."""
    stem = "(duration|dur|elapsed|time|timestamp|start|end|seen|epoch|ts|[^a-z])(in)?"
    words = re.sub(r"[^a-z]+", " ", name.lower()).strip()
    units = (u for u, suffix in _UNIT_SUFFIXES.items() if re.search(f"{stem}({suffix})$", words))
    return next(units, None)


def match_columns(names: Collection[str], settings: Mapping[str, str]) -> dict[str, str]:
    originals = {_strip_punctuation(name): name for name in reversed(list(names))}
    configured = _select_applicable(names, settings)
    mapping = {key: originals[_strip_punctuation(name)] for key, name in configured.items()}
    for key, patterns in _NAME_PATTERNS.items():
        candidates = (originals[n] for p in patterns for n in originals if re.fullmatch(p, n))
        unused = (name for name in candidates if name not in mapping.values())
        if key not in mapping and (name := next(unused, None)):
            mapping[key] = name
    return mapping


def _select_applicable(names: Collection[str], settings: Mapping[str, str]) -> dict[str, str]:
    return {} if find_absent_columns(names, settings) else _select_column_settings(settings)


def _select_column_settings(settings: Mapping[str, str]) -> dict[str, str]:
    """Return the settings whose value is a column name."""
    fields = {key: name for key, name in settings.items() if key in _NAME_PATTERNS}
    return {key: name for key, name in fields.items() if (key, name) != ("label", "none")}


def _find_missing_fields(mapping: Mapping[str, str]) -> list[str]:
    present = {*mapping, "start"} if "end" in mapping else mapping
    return [key for key in _REQUIRED_FIELDS if key not in present]


def _strip_punctuation(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


_SETTING_LOCATION = "under [columns] in the configuration"
_DURATION_PATTERN = rf"^([0-9.]+(?:e-?[0-9]+)?) ?({'|'.join(SECONDS_PER_UNIT)})$"
_ENDPOINT_PATTERN = r"^(?:\[(?P<ipv6>[^\]]+)\]|(?P<ipv4>[0-9.]+)):(?P<port>[0-9]+)$"
_MONTH_NAME_PATTERN = r"^[A-Z][a-z]{2} +[0-9]+ [0-9]|^[0-9]{2}[-/][A-Z][a-z]{2}[-/][0-9]{4}"
_TIME_OF_DAY = r"^[0-9]{1,2}:[0-9]{2}"
_UDP_PORTS = ["53", "67", "68", "123", "137", "138", "161", "500", "514", "1900", "5353"]
_MAX_MEDIAN_SECONDS = 600  # above this median, fractional durations may be milliseconds
_MIN_REVERSED_FRACTION = 0.1  # rows with a reverse row, above which a table is unidirectional
_SAMPLE_ROWS = 200
_NO_PROTOCOL_WARNING = (
    "Some rows of the table name no IP protocol. They are taken for UDP on its usual ports, such as"
    " 53, and otherwise for TCP, also in the findings' filters. The signal icmp_tunnel cannot see"
    " them."
)


@dataclass(frozen=True)
class _TableSchema:
    """Inferred once from the first rows, so that every block is converted the same way."""

    names: Mapping[str, str]
    duration_unit: str | None
    one_way: bool


def create_mapped_format(mapping: Mapping[str, str], sample: RawColumns) -> TextFormat:
    """Create a format from the result of `find_columns` and a `sample` of the first rows."""
    names = {key: normalize_column_name(name) for key, name in mapping.items()}
    schema = _TableSchema(names, _infer_duration_unit(names, sample), _is_one_way(names, sample))
    format = TextFormat("table", partial(_convert_rows, schema), columns=tuple(mapping.values()))
    return add_label_columns(format, mapping)


def create_renamed_native_format(
    mapping: Mapping[str, str], sample: RawColumns, unit: str | None
) -> TextFormat:
    """Create a format for the native flow table with renamed columns or other units.

    `unit` is the duration's unit, if its type or name determines it.
    """
    names = {key: normalize_column_name(name) for key, name in mapping.items()}
    unit = (
        sample.context.columns.get("duration_unit") or unit or _infer_duration_unit(names, sample)
    )
    schema = _TableSchema(names, unit, one_way=False)

    def convert_rows(columns: RawColumns) -> Columns:
        start, duration = _read_interval(schema, columns)
        counts = {key: _read_count(columns, names, key) for key in ("src_bytes", "dst_bytes")}
        renamed = {key: names[key] for key in names if key in FLOW_SCHEMA and key != "label"}
        columns.rows = columns.rows.with_columns(**renamed).drop(counts)
        return read_non_time_columns(columns) | counts | {"start": start, "duration": duration}

    format = TextFormat("table", convert_rows, columns=(*NATIVE.columns, *mapping.values()))
    return add_label_columns(format, mapping)


def _infer_duration_unit(names: Mapping[str, str], sample: RawColumns) -> str | None:
    name = names.get("duration", "")
    if unit := sample.context.columns.get("duration_unit") or parse_time_unit(name):
        return unit
    # Exporters that use smaller units write integers.
    texts = sample.get_text(name).str.replace(",", ".", literal=True)
    numbers = texts.cast(pl.Float64, strict=False).drop_nans().drop_nulls()
    plausible = 2 * (numbers > _MAX_MEDIAN_SECONDS).sum() < len(numbers)
    return "s" if plausible and (numbers % 1 != 0).any() else None


def _is_one_way(names: Mapping[str, str], sample: RawColumns) -> bool:
    replies = (sample.get_text(names.get(key, "")) for key in ("dst_bytes", "dst_packets"))
    if any(column.count() for column in replies) or sample.rows.is_empty():
        return False
    src, dst = (
        sample.get_raw(names[ip]) + " " + sample.get_raw(names.get(port, "")).fill_null("")
        for ip, port in (("src_ip", "src_port"), ("dst_ip", "dst_port"))
    )
    has_reverse = (src + " " + dst).is_in((dst + " " + src).implode())
    return has_reverse.sum() > _MIN_REVERSED_FRACTION * len(has_reverse)


def _convert_rows(schema: _TableSchema, columns: RawColumns) -> Columns:
    names, one_way = schema.names, schema.one_way
    start, duration = _read_interval(schema, columns)
    counts = _read_mapped_counters(schema, columns)
    denied = columns.get_raw(names.get("action", "")).str.contains(DENY_PATTERN).fill_null(False)
    denied &= ~(counts["dst_bytes"] > 0).fill_null(False) | ("dst_bytes" not in names)
    flags = map_distinct_values(columns.get_raw(names.get("flags", "")), _parse_flags, pl.UInt8)
    state = columns.get_text(names.get("action", ""))
    endpoints = _read_mapped_endpoints(names, columns)
    tcp = endpoints["proto"] == "tcp"
    _record_coverage_gaps(columns, duration, counts, endpoints["dst_port"])
    return {
        **endpoints,
        **counts,
        "start": start,
        "duration": duration,
        "byte_layer": pl.lit("ip"),
        "state": state,
        "src_flags": select_where(tcp & (flags > 0), flags),
        "one_way": pl.lit(one_way),
        "opened": tcp & (not one_way),
        "denied": denied,
    }


def _record_coverage_gaps(
    columns: RawColumns, duration: pl.Series, counts: Mapping[str, pl.Series], ports: pl.Series
) -> None:
    requirements = {
        "durations": (duration, "long cannot see its rows"),
        "ports": (ports, "lateral, guessing and scan cannot tell services apart"),
    }
    if counts["src_bytes"].count():  # missing sizes are reported separately
        requirements["packet counts"] = counts["packets"], "icmp_tunnel cannot see its rows"
        effect = "scan, fanout and flood see only what was blocked"
        requirements["replies"] = counts["dst_bytes"], effect
    for field, (column, effect) in requirements.items():
        if not column.count():
            record_coverage_gap(columns, f"no {field}", f"The table gives no {field}, so {effect}.")


def _read_mapped_endpoints(names: Mapping[str, str], columns: RawColumns) -> dict[str, pl.Series]:
    fields = {LINE: columns.rows[LINE], "proto": columns.get_raw(names.get("proto", ""))}
    for end, port in (("src", "sport"), ("dst", "dport")):
        fields[end] = columns.get_raw(names[f"{end}_ip"])
        fields[port] = columns.get_raw(names.get(f"{end}_port", ""))
        if f"{end}_port" not in names:
            parts = fields[end].str.extract_groups(_ENDPOINT_PATTERN).struct
            fields[end] = parts["ipv6"].fill_null(parts["ipv4"]).fill_null(fields[end])
            fields[port] = parts["port"]
    # Some tables give the application, such as HTTPS; an unknown protocol would lose its ports.
    protocols = map_distinct_values(fields["proto"], parse_protocol, pl.String)
    is_application = is_unknown_protocol(protocols) & (fields["dport"].fill_null("0") != "0")
    if (assumed := is_application.fill_null(False) | ("proto" not in names)).any():
        udp = fields["dport"].is_in(_UDP_PORTS) | fields["sport"].is_in(_UDP_PORTS)
        guess = select_where(udp, "udp", "tcp")
        fields["proto"] = select_where(assumed, guess, fields["proto"])
        record_coverage_gap(columns, "no protocol", _NO_PROTOCOL_WARNING)
    columns.rows = pl.DataFrame(fields)
    return read_endpoints(columns)


def _read_interval(schema: _TableSchema, columns: RawColumns) -> tuple[pl.Series, pl.Series]:
    """Return the start times and durations."""
    names = schema.names
    start, end = (_read_time(columns, names, k) if k in names else None for k in ("start", "end"))
    duration = pl.Series(dtype=pl.Float64).clear(columns.rows.height)
    if start is not None and end is not None and not schema.duration_unit:
        return start, columns.compute_duration(start, end)
    if "duration" in names:
        duration = _read_duration(columns, names["duration"], schema.duration_unit)
    elif start is not None and end is not None:
        duration = columns.compute_duration(start, end)
    if start is None:
        assert end is not None
        start = subtract_seconds(end, duration)
    return start, duration


def _read_time(columns: RawColumns, names: Mapping[str, str], key: str) -> pl.Series:
    name, settings = names[key], columns.context.columns
    texts = columns.get_text(name)
    if "date" in names and matches_majority(texts.drop_nulls().head(_SAMPLE_ROWS), _TIME_OF_DAY):
        texts = (columns.get_text(names["date"]) + " " + texts).alias(name)
    sample = texts.drop_nulls().head(_SAMPLE_ROWS)
    unit = settings.get("time_unit") or parse_time_unit(name)
    if time_format := settings.get("time_format"):
        times = _parse_with_format(columns, texts, time_format)
    elif unit and matches_majority(sample, r"^[0-9.]+$"):
        micros = (columns.parse_decimals(texts)[0] * (SECONDS_PER_UNIT[unit] * 1e6)).round()
        times = micros.cast(pl.Int64, strict=False).cast(TIME)
    elif matches_majority(sample, _MONTH_NAME_PATTERN):
        return read_log_times(columns, texts)
    else:
        columns.rows = columns.rows.with_columns(texts)
        try:
            return read_times(columns, name, dated=True)
        except InputError as error:
            raise InputError(f"{error}, or give time_format {_SETTING_LOCATION}") from None
    columns.reject(~times.is_between(MIN_TIME, MAX_TIME).fill_null(False), "bad time", texts)
    return times


def _parse_with_format(columns: RawColumns, texts: pl.Series, time_format: str) -> pl.Series:
    polars_format = time_format.replace(".%f", "%.f")
    try:
        times = texts.str.to_datetime(polars_format, time_unit="us", strict=False)
    except pl.exceptions.PolarsError:
        message = f"time_format {time_format!r} {_SETTING_LOCATION} is no layout of a time"
        raise InputError(message) from None
    return times.cast(TIME) if times.dtype != pl.Datetime("us") else localize_times(columns, times)


def _read_duration(columns: RawColumns, name: str, unit: str | None) -> pl.Series:
    texts = columns.get_text(name)
    sample = texts.drop_nulls().head(_SAMPLE_ROWS)
    if matches_majority(sample, ":"):
        return columns.read_clock_duration(name)
    if matches_majority(sample, _DURATION_PATTERN):
        number, units = texts.str.extract_groups(_DURATION_PATTERN).struct.unnest()
        scale = units.replace_strict(SECONDS_PER_UNIT, default=None, return_dtype=pl.Float64)
        return columns.validate_durations(number.cast(pl.Float64, strict=False) * scale, texts)
    numbers, texts = columns.parse_decimals(texts)
    if not unit and (numbers > 0).any():
        advice = f"give duration_unit ({', '.join(SECONDS_PER_UNIT)}) {_SETTING_LOCATION}"
        columns.raise_input_error(
            numbers > 0, texts.alias(name), f"its unit is ambiguous: {advice}"
        )
    return columns.validate_durations(numbers * SECONDS_PER_UNIT[unit or "s"], texts)


def _read_mapped_counters(schema: _TableSchema, columns: RawColumns) -> dict[str, pl.Series]:
    counts = {}
    for unit in ("bytes", "packets"):
        keys = f"src_{unit}", f"dst_{unit}", unit
        sent, received, total = (_read_count(columns, schema.names, key) for key in keys)
        if schema.one_way:
            sent = sent.fill_null(total)
            received = sent * 0
        counts[f"src_{unit}"] = sent.fill_null((total - received).clip(0))
        counts[f"dst_{unit}"] = received.fill_null((total - sent).clip(0))
        counts[unit] = (counts[f"src_{unit}"] + counts[f"dst_{unit}"]).fill_null(total)
    total = counts.pop("bytes")
    if not counts["src_bytes"].count() and total.count():
        counts["dst_bytes"] = total.clip(1)
        record_combined_bytes(columns, f"The column {schema.names['bytes']!r}")
    elif not counts["src_bytes"].count():
        record_missing_sizes(columns, "The table")
    return counts


def _read_count(columns: RawColumns, names: Mapping[str, str], key: str) -> pl.Series:
    name, scale = names.get(key, ""), BYTES_PER_UNIT[columns.context.columns.get("bytes_unit", "B")]
    if scale == 1 or not key.endswith("bytes"):
        return columns.read_count(name, required=False)
    numbers, texts = columns.parse_decimals(columns.get_text(name))
    counts = (numbers * scale).round().cast(pl.Int64, strict=False)
    valid = counts.is_between(0, MAX_COUNT).fill_null(False)
    columns.reject(texts.is_not_null() & ~valid, "bad count")
    return counts


def _parse_flags(text: str) -> int:
    try:
        return int(text.removesuffix(".0"), 0) & 0xFF
    except ValueError:
        return parse_flag_letters(text)
