"""Records inside syslog, SIEM envelopes, JSON documents and archives."""

import gzip
import io
import json
import shutil
import subprocess
import tarfile
import zipfile

import pytest
import vendors
from packets import add_ethernet, build_pcap, build_tcp

from stoutflow.errors import InputError
from stoutflow.files import archives, streams
from stoutflow.read import documents
from stoutflow.read import text as lines
from stoutflow.read.reader import resolve_inputs

ROWS = vendors.network(hosts=1)[:30]
OBJECTS = list(map(json.loads, vendors.zeek_json(ROWS).splitlines()))
TSV = vendors.zeek_tsv(ROWS)


def assert_same_records(read, text, plain=TSV):
    (records, ledger), (expected, _) = read(text), read(plain)
    assert records.drop("observer").equals(expected.drop("observer"))
    assert not ledger.skipped


def quote_csv_field(text):
    return '"' + text.replace('"', '""') + '"'


@pytest.mark.parametrize(
    "header",
    [
        "May  7 08:00:00 tap zeek[12]: ",
        "<30>May 17 08:00:00 zeek: ",
        "2024-05-17T08:00:00.123456+02:00 tap.example zeek: ",
        '<30>1 2024-05-17T08:00:00Z tap zeek 12 conn [origin ip="{1} \\] 2"][meta n="3"] \ufeff',
        "118 <30>1 - tap zeek - - - ",
        "May 17 08:00:01 relay <30>May 17 08:00:00 tap zeek: @cee: ",
    ],
)
def test_syslog_headers(read, header):
    assert_same_records(read, vendors.text(header + json.dumps(row) for row in OBJECTS))


def test_a_delimited_log_in_syslog(read):
    assert_same_records(
        read, vendors.text(f"May 17 08:00:00 tap zeek: {line}" for line in TSV.splitlines())
    )


def nest_zeek_id(row):
    endpoints = {key[3:]: value for key, value in row.items() if key.startswith("id.")}
    return {key: value for key, value in row.items() if not key.startswith("id.")} | {
        "id": endpoints
    }


@pytest.mark.parametrize(
    "wrap",
    [
        lambda row: {"_index": "z", "_source": row | {"note": 'a\\"}'}, "fields": {"x": [1]}},
        lambda row: {"result": {key: str(value) for key, value in row.items()}},
        lambda row: {"result": {"_raw": f"May 17 08:00:00 tap zeek: {json.dumps(row)}"}},
        lambda row: {"_source": {"message": json.dumps(row), "log": {"source": {"address": "x"}}}},
        lambda row: {"_source": nest_zeek_id(row)},
    ],
)
def test_envelopes(read, wrap):
    assert_same_records(read, vendors.objects(map(wrap, OBJECTS)))


def test_csv_envelope(read):
    plain = vendors.asa(ROWS)
    assert_same_records(
        read,
        vendors.text(["host,_raw", *(f"fw,{quote_csv_field(t)}" for t in plain.splitlines())]),
        plain,
    )


def test_envelope_timestamp_is_the_fallback(read):
    line = vendors.pfsense(ROWS).partition(": ")[2].partition("\n")[0]
    records, _ = read(vendors.objects([{"@timestamp": "2024-05-17T08:00:00Z", "message": line}]))
    assert records["start"].to_list() == [vendors.T0]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda rows: rows,
        lambda rows: {"records": rows},
        lambda rows: {
            "took": 1,
            "_shards": {"failed": 0},
            "hits": {"total": {"value": 9}, "hits": [{"_source": row} for row in rows]},
        },
    ],
)
def test_documents_are_independent_of_block_boundaries(read, monkeypatch, wrap, indent):
    monkeypatch.setattr(lines, "BLOCK_BYTES", 2999)
    assert_same_records(
        read, json.dumps(wrap([row | {"note": '}]{"'} for row in OBJECTS]), indent=indent) + "\n"
    )


@pytest.mark.parametrize("indent", [None, 2])
def test_malformed_record_does_not_affect_other_records(read, indent):
    text = json.dumps(OBJECTS, indent=indent).replace('"C00000000000000004"', '{"x', 1) + "\n"
    records, ledger = read(text)
    assert (records.height, ledger.reasons["bad JSON"].count) == (len(ROWS) - 1, 1)


def test_truncated_document_gives_complete_records_and_a_warning(read):
    records, ledger = read(json.dumps(OBJECTS)[:-50].encode())
    assert records.height == len(ROWS) - 1
    assert "cut short" in ledger.warnings[0]


def test_unterminated_record_is_rejected(read, monkeypatch):
    monkeypatch.setattr(documents, "MAX_RECORD_BYTES", 1 << 20)
    with pytest.raises(InputError, match="does not end within 1 MB"):
        read(json.dumps(OBJECTS)[:-2] + ', "x": "' + "y" * (2 << 20) + "\n")


def test_syslog_file_may_mix_formats(read):
    late = vendors.text(f"May 17 09:00:00 tap zeek: {json.dumps(row)}" for row in OBJECTS)
    filler = "May 17 08:00:00 fw cron[1]: started\n" * 8000
    records, ledger = read(vendors.asa(ROWS[:1]) + filler + vendors.windows_firewall(ROWS) + late)
    assert records.height == 2 + 2 * len(ROWS)
    assert {reason: entry.count for reason, entry in ledger.reasons.items()} == {
        "another kind of message": 8000
    }


def build_zip(files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def build_tar(files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


@pytest.mark.parametrize(
    "pack", [build_zip, build_tar, lambda files: gzip.compress(build_tar(files))]
)
class TestArchives:
    def test_are_read_like_directories(self, read, pack, tmp_path):
        capture = build_pcap(add_ethernet([(0, build_tcp("10.0.0.1", 50000, "192.0.2.1", 80, 2))]))
        files = {"./a/conn.log.gz": gzip.compress(TSV.encode()), "../../one.pcap": capture}
        files |= {
            "notes.txt": b"hello",
            "a/._conn.log": TSV.encode(),
            "in.zip": build_zip({"a": "b"}),
        }
        records, ledger = read(pack(files))
        assert records.height == len(ROWS) + 1
        assert ledger.ignored_files == [f"{tmp_path}/log/notes.txt"]
        assert any("archive within an archive" in warning for warning in ledger.warnings)
        assert resolve_inputs([tmp_path]) == list(tmp_path.iterdir()) == [tmp_path / "log"]

    def test_without_logs_are_rejected(self, read, pack):
        with pytest.raises(InputError, match="no flow log among the archive's 1 files"):
            read(pack({"notes.txt": b"hello"}))

    def test_member_count_is_limited(self, read, pack, monkeypatch):
        monkeypatch.setattr(archives, "MAX_MEMBERS", 3)
        with pytest.raises(InputError, match="more files than the limit"):
            read(pack({str(n): b"x" for n in range(5)}))


def test_expansion_is_limited_for_a_whole_archive(read, monkeypatch):
    monkeypatch.setattr(streams, "MIN_EXPANSION_CHECK_BYTES", 1 << 20)
    inner = gzip.compress(TSV.encode() + b"\n" * 900_000)
    with pytest.raises(InputError, match="expands more than 500 times"):
        read(gzip.compress(build_tar({f"{n}.gz": inner for n in range(50)})))


@pytest.mark.parametrize("corrupt", [lambda rest: b"", lambda rest: b"x" * 512 + rest[512:]])
def test_corrupt_tar_archive_causes_a_warning(read, corrupt):
    data = build_tar({"a.log": TSV.encode(), "b.log": TSV.encode()})
    second = data.index(b"b.log")
    records, ledger = read(data[:second] + corrupt(data[second:]))
    assert records.height == len(ROWS)
    assert "cut short or corrupt" in ledger.warnings[0]


def test_unsupported_member_error_names_the_member(read):
    with pytest.raises(InputError, match=r"conn\.log: it is encrypted, sparse or packed"):
        read(build_zip({"conn.log": TSV}, zipfile.ZIP_BZIP2))


class TestNfcapd:
    def test_missing_nfdump_error_includes_the_command(self, read, monkeypatch):
        monkeypatch.setenv("PATH", "")
        with pytest.raises(InputError, match=r"TZ=UTC nfdump -r \S+ -o json"):
            read(b"\x0c\xa5\x02\0" + bytes(60))

    def test_times_are_utc_in_any_time_zone(self, read, tmp_path, monkeypatch):
        if not shutil.which("nfpcapd"):
            pytest.skip("needs nfdump")
        packets = [(n, build_tcp("10.0.0.1", 50000 + n, "192.0.2.1", 80, 2)) for n in range(3)]
        (capture := tmp_path / "in.pcap").write_bytes(build_pcap(add_ethernet(packets)))
        (directory := tmp_path / "flows").mkdir()
        subprocess.run(["nfpcapd", "-r", capture, "-w", directory], check=True, capture_output=True)
        monkeypatch.setenv("TZ", "Asia/Tokyo")
        columns = ("start", "src_ip", "src_port", "src_bytes")
        expected = read(capture)[0].select(columns).sort("start")
        files = {path.name: path.read_bytes() for path in directory.iterdir()}
        for source in (directory, build_zip(files)):
            records, _ = read(source, tz="America/Lima")
            assert records.select(columns).sort("start").equals(expected)
