import bz2
import gzip
import json
import lzma
import random
from compression import zstd
from contextlib import suppress

import polars as pl
import pytest
from read.samples import EVE_ROW, NFDUMP_ROW, ZEEK_ROW, format_argus, format_json_lines, format_zeek

from stoutflow.errors import InputError
from stoutflow.files import streams
from stoutflow.read import text as text_module

COMPRESSORS = [gzip.compress, lzma.compress, zstd.compress, bz2.compress]
LOGS = {
    "argus": format_argus(*[{}] * 6),
    "zeek": format_zeek(*[{}] * 6),
    "zeek json": format_json_lines(*[ZEEK_ROW] * 6),
    "eve": format_json_lines(*[EVE_ROW] * 6),
    "nfdump": json.dumps([NFDUMP_ROW] * 6, indent=1),
}


@pytest.mark.parametrize(
    ("reason", "change"),
    [
        *(("bad duration", {"dur": text}) for text in ["-1", "NaN", "inf", "1e12", "x"]),
        *(("bad count", {"packets": text}) for text in ["-1", "", "NaN", "1.5", "9" * 19]),
        *(("bad time", {"start": text}) for text in ["", "12", "2024/02/30 10:00:00.250000"]),
        ("bad time", {"start": "2024/03/05 10:00:00.250000x"}),
        ("bad count", {"src_bytes": "2501"}),
        ("bad count", {"bytes": "2.500"}),
        ("bad port", {"sport": "65536"}),
        ("bad address", {"dst": "198.51.100"}),
        ("bad protocol", {"proto": "300"}),
        ("wrong number of fields", {"label": "a,b"}),
        ("wrong number of fields", {"label": "," * 256}),
        ("wrong number of fields", {"state": '"open'}),
        ("wrong number of fields", {"start": "#N/A"}),
    ],
)
def test_malformed_row_is_skipped_with_its_line_number(read, tmp_path, reason, change):
    records, ledger = read(format_argus({}, {}) + "\n" + format_argus(change, {}))
    assert records.height == 3 and ledger.skipped == 1
    assert ledger.reasons[reason].examples == [f"{tmp_path / 'log'}:6"]


@pytest.mark.parametrize(
    "line",
    ['{"ts":', '{"a":1}{"b":2}', '{"a":"\x01}', "[1]", '{"a":' + "[" * 99_999 + "}", '{"flow":5}'],
    ids=range(6),
)
def test_malformed_json_line_does_not_affect_adjacent_lines(read, line):
    records, ledger = read(f"{format_json_lines(EVE_ROW)}{line}\n{format_json_lines(EVE_ROW)}")
    (skipped,) = ledger.reasons.values()
    assert records.height == 2 and skipped.damaged and skipped.examples[0].endswith(":2")


@pytest.mark.parametrize("name", LOGS)
def test_truncated_file_yields_its_complete_records(read, name):
    log = LOGS[name]
    records, ledger = read(log[: log.rindex("192.0.2.1") + 5])
    assert records.equals(read(log)[0].head(5))
    assert ledger.reasons["cut short"].count == 1 and "cut short" in ledger.warnings[0]


@pytest.mark.parametrize("compress", COMPRESSORS)
def test_compression_and_truncation_are_detected_by_content(read, compress):
    compressed = compress(LOGS["argus"].encode())
    records, ledger = read(compressed + compressed)
    assert records.height == 12 and not ledger.warnings
    records, ledger = read(compressed + compressed[:20])
    assert records.height == 6 and "cut short" in ledger.warnings[0]


@pytest.mark.parametrize("name", LOGS)
def test_result_is_independent_of_block_size(read, monkeypatch, name):
    log = LOGS[name].replace("192.0.2.1", "x", 1)
    records, ledger = read(log)
    monkeypatch.setattr(text_module, "BLOCK_BYTES", 97)
    small_block_records, small_block_ledger = read(log)
    assert small_block_records.equals(records) and small_block_ledger == ledger


RESAVES = {
    "bom and crlf": lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace(",", "\t").encode("utf-16"),
    "decimal commas": lambda text: text.replace(",", ";").replace("1.5;", "1,5;"),
    "quoted": lambda text: "".join('"' + t.replace(",", '","') + '"\n' for t in text.splitlines()),
    "title and empty rows": lambda text: f"sep=,\nFlows,,\n\n{text}{',' * 12}\n",
    "padded": lambda text: text.replace(",", " , "),
    "trailing separator": lambda text: text.replace("\n", ",\n"),
}


@pytest.mark.parametrize("name", RESAVES)
def test_resaved_file_yields_equal_records(read, name):
    records, ledger = read(RESAVES[name](LOGS["argus"]))
    assert records.equals(read(LOGS["argus"])[0]) and not ledger.skipped


@pytest.mark.parametrize("separator", ["\t", ",", ";"])
def test_zeek_padded_by_a_spreadsheet(read, separator):
    log = LOGS["zeek"].replace("1300\n", "1300\t\n").replace("\t", separator)
    assert read(log)[0].equals(read(LOGS["zeek"])[0])


UNUSABLE = [
    (b"", "empty"),
    (b"\0\1\2", "binary"),
    (b"PAR1 and no more", "Parquet"),
    (gzip.compress(b"x")[:12], "cut short"),
    ("a,b\n1,2\n", "not a known flow log"),
    (format_argus(), "no rows"),
    (format_argus({"src": "host.example"}), "line 2: bad address"),
    (format_argus({"start": "10:00:00.25"}), "ra -u"),
    (format_argus({}).replace("SrcBytes", "Flgs").replace("TotBytes", "Loss"), "ra -u"),
    (format_zeek({"ts": "XXXXXXXXXX.XXXXXX"}), "masked"),
    *(
        (format_argus({"start": text}), "spreadsheet")
        for text in ["03/05/2024 10:00", "45356.41", "00:00.3", "2024-03-05 10:00", "1.71E+09"]
    ),
    (format_argus({"bytes": '"2,500"'}), "spreadsheet"),
    (format_argus({"sport": "40.000"}), "spreadsheet"),
    (format_argus({"dur": '"1,500"'}), "spreadsheet"),
    (format_argus({}).replace("Label", "x," * 2000), "more columns"),
    (format_argus({}).partition("\n")[0] + "\n" + "x" * (2 << 20), "too long"),
    (zstd.compress((format_argus({}) + ("#a" * 5000 + "\n") * 800).encode()), "expands"),
]


@pytest.mark.parametrize(("content", "cause"), UNUSABLE, ids=[cause for _, cause in UNUSABLE])
def test_unusable_input_raises_one_line_error_with_cause(read, monkeypatch, content, cause):
    monkeypatch.setattr(streams, "MIN_EXPANSION_CHECK_BYTES", 1 << 20)
    with pytest.raises(InputError, match=cause) as raised:
        read(content)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("name", LOGS)
def test_random_corruption_does_not_affect_other_rows(read, name):
    rng, has_result = random.Random(name), False
    for byte in b'\0\n\r\t",#{}[\\.-9\xff':
        log = bytearray(LOGS[name].encode())
        log[rng.randrange(len(log))] = byte
        with suppress(InputError):  # the header was hit
            assert read(bytes(log))[0].height >= 4
            has_result = True
    assert has_result


@pytest.mark.parametrize("start", ["x^", "x\x01"])
def test_file_with_zlib_magic_is_parsed_as_text(read, start):
    header, row = format_argus({}).splitlines()
    assert read(f"Note,{header}\n{start},{row}\n")[0].height == 1
    records, ledger = read(f"{start}\n{format_json_lines(EVE_ROW)}")
    assert (records.height, ledger.skipped) == (1, 1)


@pytest.mark.parametrize("start", [b"\x1f\x8b", b"(\xb5/\xfd"])
def test_row_with_compression_magic_is_parsed_as_text(start):
    rows = text_module.scan_delimited(
        start + b",b\n", schema={"a": pl.String, "b": pl.String}
    ).collect()
    assert rows["b"].to_list() == ["b"]
