"""Small files that expand to far more are rejected before decompression or parsing."""

import gzip
import json
import zipfile
import zlib
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydantic import ValidationError

from stoutflow import InputError, load_model, read_flows, read_table
from stoutflow.cli.config import read_configuration
from stoutflow.context import feeds, indicators
from stoutflow.context.indicators import read_indicators
from stoutflow.context.lists import SUFFIXES, PublicLists
from stoutflow.files import parquet, stored, streams
from stoutflow.learn.appcon.profiles import Profiles, load_profiles
from stoutflow.learn.modelfile import Model
from stoutflow.state.documents import DocumentCodec
from stoutflow.state.manifest import Manifest
from stoutflow.state.migration import open_state
from stoutflow.state.store import StoredFile

STORED_DIRECTORY = Path(__file__).parents[1] / "learn/stored"
FLOW = {"time": 1.7e9, "src_ip": "10.0.0.1", "dst_ip": "192.0.2.1", "label": "benign"}
READERS = pytest.mark.parametrize("read", [read_flows, lambda path: read_table(path, "label")])


def repeat_row(row_count, values):
    return pl.select(**{name: pl.repeat(value, row_count) for name, value in values.items()})


@pytest.fixture
def small_limit(monkeypatch):
    monkeypatch.setattr(streams, "MIN_EXPANSION_CHECK_BYTES", 1 << 20)


@pytest.fixture(scope="module")
def dense_parquet(tmp_path_factory):
    path = tmp_path_factory.mktemp("limits") / "rows.parquet"
    repeat_row(1_100_000, FLOW).write_parquet(path)
    return path


@READERS
def test_parquet_row_limit(read, dense_parquet, tmp_path):
    (tmp_path / "rows.gz").write_bytes(gzip.compress(dense_parquet.read_bytes()))
    for path in (dense_parquet, tmp_path / "rows.gz"):
        with pytest.raises(InputError, match="unpack to 1,100,000 rows"):
            read(path)


@READERS
def test_parquet_dictionary_strings_count_per_row(read, tmp_path):
    long_strings = pa.DictionaryArray.from_arrays(np.zeros(3000, np.int32), ["x" * 100_000])
    table = repeat_row(3000, FLOW).to_arrow().append_column("proto", long_strings)
    pq.write_table(table, tmp_path / "t.parquet", store_schema=False)
    with pytest.raises(InputError, match=r"more text than the limit|unpack to 286 MB"):
        read(tmp_path / "t.parquet")


def build_nested_struct(depth):
    return {"in": build_nested_struct(depth - 1)} if depth else 1


@pytest.mark.parametrize(
    ("make_column", "message"),
    [
        (lambda: [bytes(7 << 20)], "unpack to 7 MB"),
        (lambda: [np.zeros(1_100_000, np.int8)], "unpack to 1,100,000 rows"),
        (lambda: [build_nested_struct(70)], "nested deeper"),
    ],
)
@pytest.mark.usefixtures("small_limit")
def test_parquet_limits_apply_to_a_single_cell(make_column, message, tmp_path):
    pq.write_table(pa.table({"a": make_column()}), tmp_path / "t.parquet", compression="zstd")
    with pytest.raises(InputError, match=message):
        read_flows(tmp_path / "t.parquet")


def test_parquet_cell_limit(tmp_path):
    repeat_row(900_000, {f"c{n}": True for n in range(30)}).write_parquet(tmp_path / "t.parquet")
    with pytest.raises(InputError, match="unpack to 27,000,000 cells"):
        read_table(tmp_path / "t.parquet", "c0")


@pytest.mark.parametrize(
    "options", [{}, {"data_page_version": "2.0"}, {"use_dictionary": False, "row_group_size": 9999}]
)
def test_parquet_with_many_varied_rows_is_accepted(options, tmp_path):
    ports = np.random.default_rng(0).integers(0, 16, 1_100_000)
    pq.write_table(pa.table({"port": ports}), tmp_path / "t.parquet", **options)
    assert parquet.open_parquet(tmp_path / "t.parquet", "t").whole().height == len(ports)


def test_corrupt_parquet_metadata_raises_only_input_error(tmp_path):
    repeat_row(5, FLOW).write_parquet(path := tmp_path / "t.parquet")
    original, rejected_count = path.read_bytes(), 0
    for offset in range(0, len(original), 3):
        path.write_bytes(
            original[:offset] + bytes([original[offset] ^ 0x9D]) + original[offset + 1 :]
        )
        try:
            parquet.open_parquet(path, "t")
        except InputError:
            rejected_count += 1
    assert rejected_count > 20


def test_state_reads_its_own_dense_file_but_rejects_a_substitute(dense_parquet, tmp_path):
    template = StoredFile("", "records", "pending", 0, weight=1, first=0, last=1, end=1)
    with open_state(tmp_path / "state") as state:
        for row_count in (1_100_000, 1):
            state.add_file(template, repeat_row(row_count, FLOW))
        state.commit()
        large, small = state.files
    (tmp_path / "state" / small).write_bytes(dense_parquet.read_bytes())
    with open_state(tmp_path / "state") as state:
        assert state.read_table(large).height == 1_100_000
        with pytest.raises(InputError, match="damaged"):
            state.read_table(small)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.example\n" * 101, "more lines than"),
        ("a.example\r" * 101, "more lines than"),
        ("a.example\t" * 201, "more cells than"),
        ("11.0.0.1-11.255.255.254\n" * 3, "more entries than"),
        (json.dumps(["a.example"] * 101), "more entries than"),
        (json.dumps([[]] * 202), "more cells than"),
        ("[" * 300 + "]" * 300, "more texts and lists than"),
        ("[" * 70 + "]" * 70, "nested deeper than"),
        ("a.example " * 100_001, "a line or text is over"),
    ],
    ids=lambda value: value[:12],
)
@pytest.mark.parametrize("zipped", [False, True])
def test_indicator_list_limits(text, message, zipped, tmp_path, monkeypatch):
    for module in (feeds, indicators):
        monkeypatch.setattr(module, "MOST_ENTRIES", 100)
    monkeypatch.setattr(feeds, "_MOST_CELLS", 200)
    (path := tmp_path / "list").write_text(text, newline="")
    if zipped:
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("list", text)
    with pytest.raises(InputError, match=f"list: .*{message}"):
        read_indicators(path)


def test_zip_with_unbounded_compression_method_is_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "list.zip", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("list", "a.example")
    with pytest.raises(InputError, match="neither stored nor deflated"):
        read_indicators(tmp_path / "list.zip")


def test_long_indicator_list_is_stored_as_integers(tmp_path):
    ips = [f"11.{n >> 16}.{n >> 8 & 255}.{n & 255}" for n in range(0, 220_000, 2)]
    (tmp_path / "list").write_text("\n".join(ips))
    networks = read_indicators(tmp_path / "list").networks
    assert networks.table.estimated_size() < 40 * len(ips) == 40 * len(networks)
    assert networks.contains(pl.Series([ips[0], "11.0.0.1", ips[-1]])).to_list() == [
        True,
        False,
        True,
    ]


@pytest.mark.parametrize("model_type", [Model, Profiles, Manifest])
def test_every_stored_list_schema_fails_fast(model_type):
    def iter_list_schemas(schema):
        if isinstance(schema, dict):
            yield from [schema] if schema.get("type") in ("list", "tuple") else []
            schema = list(schema.values())
        for child in schema if isinstance(schema, list) else ():
            yield from iter_list_schemas(child)

    assert {
        schema.get("fail_fast") for schema in iter_list_schemas(model_type.__pydantic_core_schema__)
    } == {True}


def test_invalid_model_reports_only_the_first_error(tmp_path):
    model = json.loads((STORED_DIRECTORY / "model-1.json").read_text())
    model["detector"]["floor"]["trees"]["feature"] = [0.5] * 1000
    with pytest.raises(ValidationError) as raised:
        Model.model_validate(model)
    assert raised.value.error_count() == 1
    (tmp_path / "m").write_text(json.dumps(model))
    with pytest.raises(InputError, match=r"damaged model file: .*feature\.0"):
        load_model(tmp_path / "m")


@pytest.mark.parametrize(
    ("load", "description"), [(load_model, "model"), (load_profiles, "profiles")]
)
@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("[" + "0," * 1001 + "0]", "more values than"),
        ("[" * 1_000_001, "more texts and lists than"),
        ("[" * 5000 + "]" * 5000, "damaged .* recursion limit"),
    ],
    ids=["values", "parts", "depth"],
)
def test_stored_file_limits(load, description, value, message, tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "MAX_VALUE_COUNT", 1000)
    (tmp_path / "f").write_text(f'{{"format": "stoutflow-{description}", "a": {value}}}')
    with pytest.raises(InputError, match=message):
        load(tmp_path / "f")


def test_model_over_the_load_limit_is_not_saved(tmp_path, monkeypatch):
    model = load_model(STORED_DIRECTORY / "model-1.json")
    monkeypatch.setattr(stored, "MAX_VALUE_COUNT", 1000)
    with pytest.raises(InputError, match="could not be loaded"):
        model.save(tmp_path / "m")
    assert not any(tmp_path.iterdir())


def test_state_document_compression_ratio_limit(tmp_path):
    documents, empty = DocumentCodec(str), " " * 2_000_000
    assert documents.decode(documents.encode(empty), tmp_path) == empty
    with pytest.raises(InputError, match="damaged"):
        documents.decode(zlib.compress(json.dumps(empty).encode(), 9), tmp_path)


def test_public_list_limits(tmp_path):
    (tmp_path / SUFFIXES).write_text("com\n" * 1_000_001)
    (tmp_path / "tranco").mkdir()
    (tmp_path / "tranco/list.json").write_text("[" * 10_000_001)
    with pytest.raises(InputError, match="too large"):
        PublicLists(tmp_path).suffixes()
    with pytest.raises(InputError, match="more texts and lists than"):
        PublicLists(tmp_path).entries("tranco")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a = " + "[" * 5000 + "]" * 5000, "nested too deeply"),
        ("a = " + "{b = " * 5000 + "1" + "}" * 5000, "nested too deeply"),
        ("a" + ".a" * 5000 + " = 1", "more parts than"),
        ("[a" + """ . "b\\"".'c'""" * 2500 + "]", "more parts than"),
        ("a = " + "9" * 5000, "not TOML"),
    ],
    ids=lambda value: value[:8],
)
def test_configuration_limits(text, message, tmp_path):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_configuration(tmp_path / "c.toml", {})


def write_prefix_encoded(path, column, **options):
    """Write `column` with DELTA_BYTE_ARRAY, which omits the prefix shared with the last string."""
    table = repeat_row(len(column), FLOW).to_arrow().append_column("note", column)
    leaf = {"struct": "note.a", "list": "note.list.element"}.get(str(column.type).split("<")[0])
    encoding = {leaf or "note": "DELTA_BYTE_ARRAY"}
    options["write_statistics"] = False
    pq.write_table(table, path, use_dictionary=list(FLOW), column_encoding=encoding, **options)
    return path


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("compression", ["none", "snappy"])
@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.usefixtures("small_limit")
def test_parquet_shared_prefixes_count_towards_the_limit(version, compression, is_nested, tmp_path):
    def write_and_open(strings):
        column = (
            pa.StructArray.from_arrays([pa.array(strings)], ["a"])
            if is_nested
            else pa.array(strings)
        )
        options = {"data_page_version": version, "compression": compression}
        return parquet.open_parquet(write_prefix_encoded(tmp_path / "t", column, **options), "t")

    typical = [f"{zlib.crc32(b'%d' % n)}.example" if n % 9 else None for n in range(3000)]
    assert write_and_open(typical).whole().height == len(typical)
    with pytest.raises(InputError, match="unpack to 8 MB"):
        write_and_open(["x" * 4096, None] * 2100)


@pytest.mark.usefixtures("small_limit")
def test_parquet_strings_in_lists_count_at_their_upper_bound(tmp_path):
    assert read_flows(write_prefix_encoded(tmp_path / "t", pa.array([["a", "ab"]] * 99))).height
    with pytest.raises(InputError, match="unpack to"):
        read_flows(write_prefix_encoded(tmp_path / "t", pa.array([["x" * 4096] * 2100])))


@pytest.mark.usefixtures("small_limit")
def test_parquet_null_fixed_width_cells_count_towards_the_limit(tmp_path):
    pq.write_table(pa.table({"a": pa.nulls(7, pa.binary(1 << 20))}), tmp_path / "t")
    with pytest.raises(InputError, match="unpack to 7 MB"):
        read_flows(tmp_path / "t")
