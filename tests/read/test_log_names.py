import gzip
import io
import json
import random
import sys
from datetime import UTC, datetime

import pytest
from command import refusal
from mmdb_writer import MMDBWriter
from netaddr import IPSet
from read.samples import read_tables
from traffic import beats, flow, office, table

from stoutflow import scan
from stoutflow.context.owners import read_owners
from stoutflow.errors import InputError
from stoutflow.execution.flows import open_flows
from stoutflow.flows.events import EVENT_SCHEMA, LINE_NUMBER
from stoutflow.flows.ledger import Ledger, ReadContext
from stoutflow.read.event_search import EventSearch
from stoutflow.read.options import ReadOptions
from stoutflow.read.text import Block

HOST, SERVER, V6, T0 = "10.0.0.5", "203.0.113.9", "2001:db8::9", 1_700_000_000.5


def build_row(server=SERVER, port=443, **fields):
    ends = {"id.orig_h": HOST, "id.orig_p": 50000, "id.resp_h": server, "id.resp_p": port}
    return {"ts": T0, "uid": "C1", **ends, **fields}


SIZES = dict.fromkeys(("orig_pkts", "resp_pkts", "orig_ip_bytes", "resp_ip_bytes"), 90)
LOGS = {
    "conn": [build_row(proto="tcp", duration=1.0, conn_state="SF", **SIZES)],
    "dns": [
        build_row("10.0.0.53", 53, query="A.example", answers=["alias.example", SERVER, V6]),
        build_row("10.0.0.53", 53, query="gone.example", answers=None),
        build_row("10.0.0.53", 53, query="txt.example", answers=["TXT 7 1.2.3.4"]),
        build_row("10.0.0.255", 137, query="PRINTER", answers=None),
    ],
    "ssl": [build_row(server_name="b.example"), build_row(server_name=None)],
    "http": [build_row(port=80, host='c"d.example:80', user_agent='"open')],
}
EXPECTED = {
    *((SERVER, name) for name in ("a.example", "b.example", 'c"d.example')),
    *((V6, "a.example"), (None, "gone.example"), (None, "txt.example")),
}


def format_tsv(rows):
    def format_value(value):
        return ",".join(value) if isinstance(value, list) else str(value or "-")

    lines = ["#separator \\x09", "\t".join(["#fields", *rows[0]])]
    return "\n".join(
        [*lines, *("\t".join(map(format_value, r.values())) for r in rows), "#close\tx\n"]
    )


def format_ndjson(rows):
    return "".join(json.dumps({k: v for k, v in r.items() if v}) + "\n" for r in rows)


def read_names(inputs, **options):
    with open_flows(inputs, ReadOptions(names=True, **options)) as dataset:
        assert set(dataset.hostnames.table["src_ip"]) <= {HOST}
        return set(dataset.hostnames.table.select("dst_ip", "name").rows()), dataset


@pytest.fixture(params=[format_tsv, format_ndjson])
def logs(request, tmp_path):
    for kind, rows in LOGS.items():
        (tmp_path / f"{kind}.log").write_text(request.param(rows))
    return tmp_path


@pytest.mark.parametrize("named", [".", "conn.log", "*.log"])
def test_zeek_event_logs_are_read_once_and_not_counted_as_records(logs, named):
    names, dataset = read_names(logs / named)
    assert names == EXPECTED
    assert set(dataset.hostnames.table["count"]) == {1}
    assert (dataset.ledger.read, dataset.ledger.ignored_files, dataset.ledger.warnings) == (
        1,
        [],
        [],
    )
    assert str(logs / "dns.log") in dataset.ledger.event_logs


@pytest.mark.parametrize("logs", [format_tsv], indirect=True)
def test_report_lists_event_logs(logs):
    assert any("dns.log" in note for note in scan(logs / "conn.log").notes)


def test_events_are_not_read_by_default(logs):
    with open_flows(logs, ReadOptions()) as dataset:
        assert dataset.hostnames.table.is_empty()


def test_only_the_same_rotation_is_read(logs):
    for kind, hour in (("conn", 9), ("dns", 9), ("ssl", 10)):
        compressed = gzip.compress((logs / f"{kind}.log").read_bytes())
        (logs / f"{kind}.{hour}:00:00.log.gz").write_bytes(compressed)
    names = {name for _, name in read_names(logs / "conn.9:00:00.log.gz")[0]}
    assert names == {"a.example", "gone.example", "txt.example"}


def test_concatenated_logs_on_standard_input(logs, monkeypatch):
    concatenated = b"".join(path.read_bytes() for path in sorted(logs.iterdir()))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(concatenated)))
    assert read_names("-")[0] == EXPECTED


def test_events_are_filtered_by_time_bounds(logs):
    (logs / "ssl.log").write_text(
        format_tsv([build_row(server_name="late.example", ts=T0 + 10**6)])
    )
    assert read_names(logs, until="2023-11-16")[0] == EXPECTED - {(SERVER, "b.example")}


@pytest.mark.parametrize("logs", [format_tsv], indirect=True)
def test_output_cannot_overwrite_event_log(logs):
    assert "dns.log" in refusal("scan", logs / "conn.log", "--json", logs / "dns.log")


def test_corrupt_event_log_warns_and_does_not_raise(logs):
    valid, rng = (logs / "dns.log").read_bytes(), random.Random(0)
    for content in (valid + b"half a li", valid + b"x" * 2**21, gzip.compress(valid)[:-9]):
        (logs / "dns.log").write_bytes(content)
        names, dataset = read_names(logs / "conn.log")
        assert (SERVER, "b.example") in names
        assert "dns.log" in dataset.ledger.warnings[0]
    for _ in range(10):
        content = bytearray(valid)
        for _ in range(4):
            content[rng.randrange(len(content))] = rng.choice(b'\0\t\n\r"{[,\xff#')
        (logs / "dns.log").write_bytes(content)
        assert read_tables([logs / "conn.log"])[2].read == 1


# Suricata wrote no tls event for three of Skype's connections; tshark finds their hellos.
@pytest.mark.parametrize(
    ("capture", "unlogged"),
    [("teams", set()), ("skype", {"apps.skype.com", "apps.skypeassets.com"})],
)
def test_eve_names_match_source_capture(data, capture, unlogged):
    def read_name_triples(path):
        with open_flows(path, ReadOptions(names=True)) as dataset:
            return set(dataset.hostnames.table.select("src_ip", "dst_ip", "name").rows())

    logged = read_name_triples(data / f"exports/{capture}/suricata_eve_all_events.json")
    assert len(logged) > 10
    captured = read_name_triples(data / f"captures/apps/{capture}.pcap")
    assert logged <= captured
    assert {name for _, _, name in captured - logged} == unlogged


def test_eve_dns_formats_and_quic(tmp_path):
    request = {"src_ip": HOST, "src_port": 50000, "dest_ip": SERVER, "dest_port": 53}
    response = {"src_ip": SERVER, "src_port": 53, "dest_ip": HOST, "dest_port": 50000}
    time = "2024-05-17T09:00:00.000000+0000"
    records = [{"rrtype": "TXT", "rdata": "1.2.3.4"}, {"rrtype": "A", "rdata": SERVER}]
    sizes = {f"{what}_to{end}": 60 for what in ("pkts", "bytes") for end in ("dst_ip", "src_ip")}
    grouped = {"CNAME": ["a.b"], "AAAA": ["2001:0db8:0000:0000:0000:0000:0000:0009"]}
    events = [
        ("flow", request, {"start": time, "end": time, **sizes}),
        ("dns", request, {"type": "answer", "rrname": "two.example", "answers": records}),
        ("dns", response, {"type": "answer", "rrname": "old.example", "grouped": grouped}),
        ("dns", request, {"type": "request", "queries": [{"rrname": 'a"]}\x1b.example'}]}),
        (
            "dns",
            response,
            {"type": "response", "queries": [{"rrname": "3.test"}], "answers": records},
        ),
        ("quic", request, {"sni": "quic.example"}),
        ("http", request, {"hostname": "web.example"}),
        ("tls", request, 5),
    ]
    (tmp_path / "eve.json").write_text(
        format_ndjson(
            {"timestamp": time, "event_type": k, "proto": "UDP", **e, k: v} for k, e, v in events
        )
    )
    assert read_names(tmp_path / "eve.json")[0] == {
        *((SERVER, name) for name in ("two.example", "3.test", "quic.example", "web.example")),
        *((V6, "old.example"), (None, r'a"]}\x1b.example')),
    }


def parse_events(format, text, *columns):
    context = ReadContext("log", Ledger())
    EventSearch(format, text, context).search(Block(text.encode()))
    assert not context.ledger.warnings
    tables = [rows.drop(LINE_NUMBER) for rows in context.events]
    assert all(rows.schema == EVENT_SCHEMA for rows in tables)
    return [row for rows in tables for row in rows.select(columns).rows()]


def format_zeek(serialize, fields, values):
    return serialize([build_row(**dict(zip(fields.split(), line, strict=True))) for line in values])


@pytest.mark.parametrize("serialize", [format_tsv, format_ndjson])
class TestZeekEvents:
    def test_endpoints(self, serialize):
        text = serialize([build_row("2001:DB8:0::9", 53, query="A.example.", proto="tcp")])
        ends = (
            datetime.fromtimestamp(T0, UTC),
            "dns",
            "tcp",
            HOST,
            50000,
            V6,
            53,
            "a.example",
            "name",
        )
        assert parse_events("Zeek", text, *EVENT_SCHEMA) == [
            (*ends, None, None, "asked", 0, "C1", None, None)
        ]

    def test_lookups(self, serialize):
        lookups = [
            ("a.test", "A", "0", ["b.test", SERVER, "2001:DB8:0::9", "999.1.1.1"]),
            ("a.test", "TXT", "0", ["TXT 5 hello", "TXT 2 hi"]),
            ("a.test", "query-65399", "3", None),
            ("a.test", "*", "2", None),
            (None, "A", "0", [SERVER]),
        ]
        text = format_zeek(serialize, "query qtype_name rcode answers", lookups)
        assert parse_events("Zeek", text, "query_type", "result", "answers", "answer_bytes") == [
            ("A", "answered", f"{SERVER},{V6}", 6),
            ("TXT", "answered", None, 7),
            ("65399", "no_such_name", None, 0),
            ("ANY", "failed", None, 0),
        ]

    def test_hellos(self, serialize):
        hellos = [
            ("a.test", "TLSv12", "Csx", "T", "CN=other.test"),
            (SERVER, "TLSv12", "Csx", "T", "CN=*.B.test,O=B"),
            (None, "DTLSv12", "C", "F", None),
            (None, "TLSv12", "sxkni", "F", "CN=midstream.test"),
            ("q.test", "TLSv13", "Cs", "F", None),
        ]
        text = format_zeek(serialize, "server_name version ssl_history established subject", hellos)
        assert parse_events("Zeek", text, "kind", "proto", "name", "name_source") == [
            ("tls", "tcp", "a.test", "name"),
            ("tls", "tcp", SERVER, "address"),
            ("tls", "udp", None, "nothing"),
            ("quic", "udp", "q.test", "name"),
            ("tls", "tcp", "b.test", "certificate"),
        ]

    def test_log_without_name_and_history(self, serialize):
        text = format_zeek(
            serialize, "server_name version resumed", [(None, "TLSv12", "F"), (None, None, "F")]
        )
        assert parse_events("Zeek", text, "name_source") == [("nothing",)]

    def test_quic(self, serialize):
        hellos = [("a.test", "ab", "ISi"), (None, "ab", "ISi"), (None, "ab", "Iis")]
        text = format_zeek(serialize, "server_name client_initial_dcid history", hellos)
        assert parse_events("Zeek", text, "kind", "proto", "name") == [
            ("quic", "udp", "a.test"),
            ("quic", "udp", None),
        ]

    def test_requests(self, serialize):
        requests = [
            (1, "CONNECT", None, "A.test:443"),
            (1, "CONNECT", None, "[2001:db8:0::9]:443"),
            (1, "GET", None, "http://me@b.test:81/x"),
            (2, "GET", "c.test", "http://b.test/"),
            (1, "GET", None, "/"),
            (1, None, None, None),
        ]
        text = format_zeek(serialize, "trans_depth method host uri", requests)
        assert parse_events("Zeek", text, "kind", "name", "name_source") == [
            ("connect", "a.test", "name"),
            ("connect", V6, "address"),
            ("http", "b.test", "name"),
            ("http", "c.test", "name"),
            ("http", None, "nothing"),
        ]

    def test_sip_is_not_http(self, serialize):
        text = format_zeek(
            serialize, "trans_depth method uri call_id", [(1, "OPTIONS", "sip:a.test", "7")]
        )
        assert parse_events("Zeek", text, "kind") == []


def format_eve(kind, bodies, ends=(HOST, 50000, SERVER, 443)):
    common = dict(zip(("src_ip", "src_port", "dest_ip", "dest_port"), ends, strict=True))
    common |= {"timestamp": "2024-05-17T09:00:00.000000+0000", "flow_id": 7, "proto": "TCP"}
    return format_ndjson(common | {"event_type": kind, kind: body} for body in bodies)


@pytest.mark.parametrize("port", [53, 443, 853])
@pytest.mark.parametrize("kind", ["answer", "response"])
def test_eve_replies_are_attributed_to_client_in_either_order(kind, port):
    reply = [{"type": kind, "rrname": "a.test"}]
    text = format_eve("dns", reply, (HOST, 999, V6, port)) + format_eve(
        "dns", reply, (V6, port, HOST, 999)
    )
    columns = ("proto", "src_ip", "src_port", "dst_ip", "dst_port", "origin_id")
    assert parse_events("Suricata", text, *columns) == [("tcp", HOST, 999, V6, port, "7")] * 2


def test_eve_lookups():
    queries = [{"rrname": "a.test", "rrtype": "TXT"}, {"rrname": "b.test", "rrtype": "65"}]
    text = '"}{"rrtype":"A","rdata":"1.2.3.4"'
    records = [{"rrtype": "TXT", "rdata": text}, {"rrtype": "A", "rdata": SERVER}]
    lookups = [
        {"type": "request", "rcode": "NOERROR", "queries": queries[:1]},
        {"type": "response", "rcode": "NOERROR", "queries": queries, "answers": records},
        {"type": "answer", "rcode": "NOERROR", **queries[0], "grouped": {"TXT": ["ab", "c"]}},
        {"type": "answer", "rcode": "NXDOMAIN", **queries[0]},
    ]
    columns = ("name", "query_type", "result", "answers", "answer_bytes")
    assert parse_events("Suricata", format_eve("dns", lookups), *columns) == [
        ("a.test", "TXT", "asked", None, 0),
        ("a.test", "TXT", "answered", SERVER, len(text)),
        ("b.test", "HTTPS", "answered", None, 0),
        ("a.test", "TXT", "answered", None, 3),
        ("a.test", "TXT", "no_such_name", None, 0),
    ]


@pytest.mark.parametrize(
    ("kind", "body", "expected"),
    [
        ("tls", {"version": "TLS 1.3"}, [("tls", None, "nothing")]),
        ("tls", {"version": "TLS 1.3", "ja3s": {"hash": "0"}}, []),
        ("tls", {"subject": "CN=a.test"}, [("tls", "a.test", "certificate")]),
        ("quic", {"version": "1", "ja3": {"hash": "0"}}, [("quic", None, "nothing")]),
        ("quic", {"version": "1"}, []),
        ("http", {"http_method": "CONNECT", "url": "a.test:443"}, [("connect", "a.test", "name")]),
        ("http", {"http_method": "GET", "url": "/"}, [("http", None, "nothing")]),
        ("http", {"http_method": "GET", "version": "2"}, []),
        ("http", {"status": 200}, []),
    ],
)
def test_eve_reports_missing_name_only_for_observed_requests(kind, body, expected):
    assert (
        parse_events("Suricata", format_eve(kind, [body]), "kind", "name", "name_source")
        == expected
    )


def test_name_flood_displaces_no_names(tmp_path):
    counts = {HOST: 5, "10.0.0.66": 400}
    rows = [
        build_row(server_name=f"n{index}.example") | {"id.orig_h": client}
        for client, count in counts.items()
        for index in range(count)
    ]
    (tmp_path / "ssl.log").write_text(format_tsv(rows))
    with open_flows(tmp_path, ReadOptions(names=True)) as dataset:
        assert dict(dataset.hostnames.table["src_ip"].value_counts().rows()) == counts


def write_database(path, record):
    writer = MMDBWriter(ip_version=4, database_type="Test")
    writer.insert_network(IPSet(["203.0.113.0/24"]), record)
    writer.to_db_file(str(path))
    return path


@pytest.mark.parametrize(
    "record",
    [
        {"autonomous_system_number": 64500, "autonomous_system_organization": "Example Org"},
        {"asn": "AS64500", "as_name": "Example Org"},
    ],
)
def test_owners(tmp_path, record):
    path = write_database(tmp_path / "asn.mmdb", record)
    assert [*map(read_owners(path), (SERVER, HOST, V6))] == ["AS64500 Example Org", None, None]
    report = scan(table([*office(12), *(flow(at, port=4444) for at in beats(120))]), asn=path)
    assert report.hosts[0].evidence[0].owners == {SERVER: "AS64500 Example Org"}


def test_invalid_asn_file_is_rejected(tmp_path):
    path = write_database(tmp_path / "city.mmdb", {"city": "Brno"})
    with pytest.raises(InputError, match="no AS numbers"):
        read_owners(path)
    valid = path.read_bytes()
    for content in (b"", b"network,asn\n", gzip.compress(valid), valid[:-30], valid[100:]):
        path.write_bytes(content)
        with pytest.raises(InputError, match=r"city\.mmdb"):
            read_owners(path)
    with pytest.raises(InputError, match="No such file"):
        read_owners(tmp_path / "absent.mmdb")
