"""Small files that are read as one give the same results as files that are read one by one."""

import gzip

import pytest
from read.samples import (
    EVE_ROW,
    ZEEK_ROW,
    format_argus,
    format_json_lines,
    format_zeek,
    read_tables,
)

from stoutflow.errors import InputError
from stoutflow.read import reader
from stoutflow.read.options import ReadOptions

FILE_COUNT = 5
DNS_ROW = {name: ZEEK_ROW[name] for name in list(ZEEK_ROW)[:7]} | {
    "id.resp_p": 53,
    "query": "a.example",
    "answers": "198.51.100.1",
}
WRITERS = {
    "zeek_tsv": lambda ports: format_zeek(*({"id.orig_p": port} for port in ports)),
    "zeek_json": lambda ports: format_json_lines(
        *(ZEEK_ROW | {"id.orig_p": port} for port in ports)
    ),
    "argus": lambda ports: format_argus(
        {"proto": "arp"}, *({"sport": str(port)} for port in ports)
    ),
    "eve": lambda ports: format_json_lines(
        EVE_ROW | {"event_type": "tls", "tls": {"sni": f"n{ports[0]}.example"}},
        *(EVE_ROW | {"src_port": port} for port in ports),
    ),
}
EDITS = {
    "bad_address": lambda text: text.replace("192.0.2.1", "192.0.2.x", 2),
    "malformed_line": lambda text: text + "malformed\n" + text.splitlines(keepends=True)[-1],
    "truncated": lambda text: text[:-45],
    "repeated_header": lambda text: text * 2,
    "no_rows": lambda text: "".join(line for line in text.splitlines(True) if "192." not in line),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "blank_lines": lambda text: text + "\n\n",
    "long_line": lambda text: text + "x" * 2**21 + "\n",
}


def write_logs(directory, write, edit=str):
    """Write rotated logs of different lengths, every other one compressed. `edit` changes one."""
    for index in range(FILE_COUNT):
        ports = range(1000 * (index + 1), 1000 * (index + 1) + index + 3)
        dns = format_zeek(*({"id.orig_p": port} for port in ports), row=DNS_ROW)
        ssl = format_json_lines(DNS_ROW | {"query": None, "server_name": f"n{index}.example"})
        for kind, text in (("conn", write(ports)), ("dns", dns), ("ssl", ssl)):
            content = (edit(text) if index == 1 else text).encode()
            path = directory / f"{kind}.0{index}:00:00.log"
            path.write_bytes(gzip.compress(content) if index % 2 else content)


@pytest.fixture
def compare(monkeypatch):
    """Assert that both ways of reading agree, and return the ledger."""

    def compare_readings(inputs, **options):
        *actual_tables, actual_ledger = read_tables(inputs, **options)
        monkeypatch.setattr(reader, "group_small_logs", lambda *_: ())
        *expected_tables, expected_ledger = read_tables(inputs, **options)
        assert actual_ledger == expected_ledger
        for actual, expected in zip(actual_tables, expected_tables, strict=True):
            assert actual.sort(actual.columns).equals(expected.sort(expected.columns))
        return actual_ledger

    return compare_readings


@pytest.mark.parametrize("format", WRITERS)
def test_valid_logs_are_concatenated(tmp_path, compare, format):
    write_logs(tmp_path, WRITERS[format])
    batches = list(reader.LogReader(ReadOptions(names=True)).read_inputs(tmp_path))
    (records,) = (batch.rows for batch in batches if batch.table == "records")
    assert records["source"].rle().struct["len"].to_list() == [3, 4, 5, 6, 7]
    ledger = compare(tmp_path)
    assert [source.records for source in ledger.sources] == [3, 4, 5, 6, 7]
    assert len(ledger.event_logs) == 2 * FILE_COUNT


@pytest.mark.parametrize("format", WRITERS)
@pytest.mark.parametrize("edit", EDITS)
def test_irregular_file_does_not_affect_other_files(tmp_path, compare, format, edit):
    write_logs(tmp_path, WRITERS[format], EDITS[edit])
    counts = [source.records for source in compare(tmp_path).sources if ".01:" not in source.name]
    assert counts == [3, 5, 6, 7]


def test_skipped_rows_are_located_in_their_own_files(tmp_path, compare):
    write_logs(tmp_path, WRITERS["argus"])
    expected = [f"{tmp_path}/conn.0{index}:00:00.log:2" for index in range(3)]
    assert compare(tmp_path).reasons["not IP"].examples == expected


def test_sibling_logs_are_listed_in_the_same_order(tmp_path, compare):
    write_logs(tmp_path, WRITERS["zeek_tsv"], EDITS["crlf"])
    assert len(compare(tmp_path / "conn.*").event_logs) == 2 * FILE_COUNT


def test_time_bounds_apply_to_each_record(tmp_path, compare):
    write_logs(
        tmp_path, lambda ports: format_zeek(*({"ts": 1_700_000_000 + port} for port in ports))
    )
    assert compare(tmp_path, since="1700003002").used == 4 + 6 + 7


def test_rejected_file_is_named_with_its_own_line(tmp_path):
    write_logs(tmp_path, WRITERS["zeek_tsv"], lambda text: text.replace("\t1200\t", "\t1.2E+11\t"))
    with pytest.raises(InputError, match=r"conn\.01:00:00\.log:3: orig_ip_bytes"):
        read_tables(sorted(tmp_path.iterdir()))
