"""Parses JSON objects into string columns, independently of any log format."""

import io
import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import reduce
from itertools import islice
from typing import Any

import polars as pl

from stoutflow.read.delimited import LINE, normalize_column_name

MAX_BRACKETS = 200  # bounds the parser's recursion depth; a flow record has fewer than 10
_SAMPLE_OBJECTS = 200


def sample_keys(head: str) -> Iterator[list[str]]:
    """Yield the normalized keys of each of the first objects in `head`."""
    if "{" not in head:  # much faster than the regex search
        return
    decoder, end = json.JSONDecoder(), 0
    starts = re.finditer(r"(?m)^[ \t]*(\{)", head)
    for start in islice(starts, _SAMPLE_OBJECTS):
        with suppress(ValueError, RecursionError):
            if start.start(1) >= end:
                value, end = decoder.raw_decode(head, start.start(1))
                yield list(map(normalize_column_name, value))


def sample_paths(texts: pl.Series) -> list[str]:
    """Return the keys of the first objects, with nested keys as "outer.inner"."""

    def walk_paths(value: dict[str, Any], prefix: str = "") -> Iterator[str]:
        for key, inner in value.items():
            is_object = isinstance(inner, dict)
            yield from walk_paths(inner, f"{prefix}{key}.") if is_object else [prefix + key]

    paths: dict[str, None] = {}
    for text in texts.filter(texts.str.starts_with("{")).head(_SAMPLE_OBJECTS):
        with suppress(ValueError, RecursionError):
            paths |= dict.fromkeys(walk_paths(json.loads(text)))
    return list(paths)


def split_paths(lines: pl.DataFrame, paths: Collection[str]) -> tuple[pl.DataFrame, pl.Series]:
    """Like `split_objects`, for paths such as "a.b.c" that may be nested or one dotted key."""
    tree: dict[str, Any] = {}
    variants: dict[str, list[list[str]]] = {}
    # Every schema key costs time in every row, and few logs use dotted keys.
    dotted_keys = [f'"{path}"' for path in paths if "." in path]
    dotted = dotted_keys and lines["text"].str.contains_any(dotted_keys).any()
    for path in paths:
        *outer, last = keys = path.split(".")
        variants[path] = [[path]] if dotted and outer else []
        variants[path] += [[path.replace("-", "_")]] if "-" in path else []
        tree |= {flat_key: pl.String for (flat_key,) in variants[path]}
        node: Any = tree
        for key in outer:
            node = node.setdefault(key, {}) if isinstance(node, dict) else None
        if isinstance(node, dict) and node.setdefault(last, pl.String) == pl.String:
            variants[path].append(keys)

    def build_dtype(node: Any) -> Any:
        if isinstance(node, dict):
            return pl.Struct({key: build_dtype(child) for key, child in node.items()})
        return node

    def get_field(keys: list[str]) -> pl.Series:
        return reduce(lambda outer, key: outer.struct.field(key), keys[1:], rows[keys[0]])

    schema = {key: build_dtype(node) for key, node in tree.items()}
    rows, line_numbers, malformed_lines = _parse_objects(lines, schema)
    columns = {
        normalize_column_name(path): reduce(pl.Series.fill_null, map(get_field, key_lists))
        for path, key_lists in variants.items()
        if key_lists
    }
    return pl.DataFrame(columns | {LINE: line_numbers}), malformed_lines


def split_objects(
    lines: pl.DataFrame, columns: Collection[str], types: Mapping[str, Any] | None = None
) -> tuple[pl.DataFrame, pl.Series]:
    """Return the `columns` of each `text` with LINE, and the numbers of the malformed lines.

    Values are strings, except for the nested keys listed in `types`.
    """
    rows, line_numbers, malformed_lines = _parse_objects(lines, _build_schema(columns, types or {}))
    fields = {
        normalize_column_name(name): pl.col(name.split("/")[0]).struct.field(name.split("/")[1])
        if "/" in name
        else pl.coalesce(name, normalize_column_name(name))
        for name in columns
    }
    return rows.select(**fields).with_columns(line_numbers), malformed_lines


def _parse_objects(
    lines: pl.DataFrame, schema: dict[str, Any]
) -> tuple[pl.DataFrame, pl.Series, pl.Series]:
    """Return the parsed objects, their line numbers, and the numbers of the malformed lines."""
    text = pl.col("text")
    has_braces = text.str.starts_with("{") & text.str.ends_with("}")
    shallow = text.str.count_matches(r"[\[{]") <= MAX_BRACKETS
    lines = lines.with_columns(valid=has_braces & shallow)
    try:
        rows = _read_valid_lines(lines, schema)
    except pl.exceptions.PolarsError:
        # Validating each line is several times slower, so it is done only after a failure.
        parses = pl.when("valid").then(text).str.json_path_match("$").is_not_null()
        lines = lines.with_columns(valid=parses)
        rows = _read_valid_lines(lines, schema, lenient=True)
    return rows, lines.filter("valid")["line"].alias(LINE), lines.filter(~pl.col("valid"))["line"]


def _build_schema(columns: Collection[str], types: Mapping[str, Any]) -> dict[str, Any]:
    schema: dict[str, Any] = {}
    for name in columns:
        outer, _, inner = name.partition("/")
        if inner:
            field = pl.Field(inner, types.get(name, pl.String))
            schema[outer] = pl.Struct([*getattr(schema.get(outer), "fields", []), field])
        else:
            schema[name] = schema[normalize_column_name(name)] = pl.String
    return schema


def _read_valid_lines(
    lines: pl.DataFrame, schema: dict[str, Any], *, lenient: bool = False
) -> pl.DataFrame:
    """With `lenient`, a value of the wrong type, such as a number for an object, becomes null."""
    valid = lines.filter("valid").select("text")
    if valid.is_empty():
        return pl.DataFrame(schema=schema)
    buffer = io.BytesIO()
    valid.write_csv(buffer, include_header=False, quote_style="never")
    rows = pl.read_ndjson(buffer.getvalue(), schema=schema, ignore_errors=lenient)
    if rows.height != valid.height:
        raise pl.exceptions.ComputeError("a line holds several objects")
    return rows.rechunk()
