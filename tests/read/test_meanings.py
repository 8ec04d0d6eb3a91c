"""Exporter-specific record semantics, and anomalous records among valid ones."""

import json

import pytest
from command import stoutflow as command
from datagrams import (
    BASIC_FIELDS,
    FIVE_TUPLE_FIELDS,
    build_message,
    build_record,
    build_set,
    build_template,
)
from exporters import capture, conn, datagrams, eve, lines, network, saved
from packets import T0
from traffic import flow

import stoutflow
from stoutflow.flows.join import join_records
from stoutflow.flows.ledger import Ledger
from stoutflow.meter.netflow import Datagram, Decoder
from stoutflow.read.formats.zeek_events import find_sibling_logs

HOST, PEER, PUBLIC = "10.0.0.5", "198.51.100.9", "203.0.113.200"
TUPLE = ("src_ip", "dst_ip", "src_port", "dst_port", "proto")


def decode_flows(fields, *rows, decoder=None, preceding_sets=()):
    sets = (
        *preceding_sets,
        build_template(9, fields),
        build_set(256, *(build_record(fields, *row) for row in rows)),
    )
    datagram = Datagram("10.255.0.1", 2055, T0, build_message(9, *sets))
    return join_records((decoder or Decoder()).decode([datagram], Ledger()))


@pytest.mark.parametrize(
    ("ports", "kind"),
    [((0, 2048), 8), ((8, 0), 8), ((2048, 0), 8), ((0, 8), 8), ((4711, 2048), 8), ((0, 0), None)],
)
def test_icmp_echo_keeps_its_source_in_every_type_encoding(read, ports, kind):
    exported = decode_flows(BASIC_FIELDS, (HOST, PEER, *ports, 1, 84, 1))
    row = f"2024-05-17 08:00:00,0,{HOST},{PEER},{ports[0]},{ports[1]},ICMP,1,84"
    dumped = join_records(read(f"ts,td,sa,da,sp,dp,pr,ipkt,ibyt\n{row}\n")[0])
    for flows in (exported, dumped):
        assert flows.select("src_ip", "src_port", "outcome").row(0) == (HOST, kind, "unanswered")


@pytest.mark.parametrize(("detail", "outcome"), [(1001, "unanswered"), (1004, "unknown")])
def test_a_denied_flow_is_a_failed_attempt_unless_it_is_a_late_packet(detail, outcome):
    flows = decode_flows(
        [*FIVE_TUPLE_FIELDS, (233, 1), (33002, 2)], (HOST, PEER, 50000, 443, 6, 3, detail)
    )
    assert flows.select("src_ip", "packets", "outcome").rows() == [(HOST, 1, outcome)]


def test_destination_nat_gives_the_internal_server():
    fields = [*BASIC_FIELDS, (225, 4), (226, 4), (227, 2), (228, 2)]
    request = PEER, PUBLIC, 40000, 2222, 6, 300, 5, PEER, HOST, 40000, 22
    reply = HOST, PEER, 22, 40000, 6, 900, 5, PUBLIC, PEER, 2222, 40000
    flows = decode_flows(fields, request, reply)
    assert flows.select(*TUPLE, "dst_bytes").rows() == [(PEER, HOST, 40000, 22, "tcp", 900)]


def test_nfdump_json_reads_firewall_events_and_nat(tmp_path):
    common = {"type": "EVENT", "proto": 6, "src4_addr": PEER, "dst4_addr": PUBLIC, "dst_port": 2222}
    common |= {"dst4_xlt_ip": HOST, "src4_xlt_ip": PEER, "dst_xlt_port": 22, "src_xlt_port": 0}
    common |= {"first": "2024-05-17T08:00:00.000", "last": "1970-01-01T00:00:00.000"}
    common |= {"t_event": "2024-05-17T08:00:09.000", "src_port": 40000, "connect_id": "7"}
    counters = {"in_packets": 2, "in_bytes": 100, "out_packets": 3, "out_bytes": 6000}
    denied = {"event": "DENIED", "src_port": 40001, "first": "1970-01-01T00:00:00.000"}
    events = [
        {"event": "CREATE"},
        counters | {"event": "UPDATE"},
        counters | {"event": "DELETE"},
        denied,
    ]
    dump = saved(tmp_path, {"events.json": lines(common | event for event in events)})
    flows = stoutflow.read_flows(dump).sort("src_port")
    assert flows.select("dst_ip", "dst_port", "duration", "src_bytes", "dst_bytes").rows() == [
        (HOST, 22, 9.0, 180, 6120),
        (HOST, 22, 0.0, 40, 0),
    ]


OUTER, INNER = ("10.9.0.1", "10.9.0.2"), (HOST, PEER, 50000, 443, 6)


@pytest.mark.parametrize(
    ("fields", "values", "expected"),
    [
        ([(8, 4), (12, 4), (4, 1)], (*OUTER, 17), (*OUTER, None, None, "udp")),
        ([(8, 4), (12, 4)], OUTER, (*INNER[:4], "tcp")),
        (
            [(27, 16), (28, 16), (7, 2), (11, 2), (4, 1)],
            ("fd00::1", "fd00::2", 60000, 4789, 17),
            ("fd00::1", "fd00::2", 60000, 4789, "udp"),
        ),
    ],
)
def test_outer_and_inner_headers_are_never_mixed(fields, values, expected):
    assert (
        decode_flows([*fields, *BASIC_FIELDS], (*values, *INNER, 300, 5)).select(TUPLE).row(0)
        == expected
    )


def test_per_sampler_rates_persist_across_restart():
    options, first, second = [(149, 4), (48, 1), (50, 4)], Decoder(), Decoder()
    rates = build_set(300, build_record(options, 0, 1, 10), build_record(options, 0, 2, 1000))
    rows = [(HOST, PEER, 50000 + sampler, 443, 6, 300, 5, sampler) for sampler in (1, 2)]
    option_sets = build_template(9, options, 300, options=True), rates
    before = decode_flows(
        [*BASIC_FIELDS, (48, 1)], *rows, decoder=first, preceding_sets=option_sets
    )
    second.exporters.restore(json.loads(json.dumps(first.exporters.snapshot())))
    for flows in (before, decode_flows([*BASIC_FIELDS, (48, 1)], *rows, decoder=second)):
        assert flows.select("src_bytes", "outcome").rows() == [
            (3000, "unknown"),
            (300000, "unknown"),
        ]


def test_sampled_flows_report_upload_but_not_fanout(tmp_path):
    fields = [*BASIC_FIELDS, (152, 8), (153, 8), (34, 4)]
    times = {n: (T0 + 9 * n) * 1000 for n in range(1, 200)}
    rows = [(HOST, f"198.18.0.{n}", 40000 + n, 443, 6, 52, 1, t, t, 100) for n, t in times.items()]
    rows += [("10.0.0.6", PEER, 40000, 22, 6, 9 * 10**6, 6000, T0 * 1000, (T0 + 900) * 1000, 100)]
    report = stoutflow.scan(saved(tmp_path, capture(datagrams(fields, rows))), local=["10.0.0.0/8"])
    findings = {(h.ip, e.signal) for h in report.hosts for e in h.evidence if e.score >= 0.5}
    assert findings == {("10.0.0.6", "upload")}
    assert any("1 packet in 100" in note and "fanout" in note for note in report.notes)


def run_watch(tmp_path, *inputs, **options):
    output = tmp_path / "flows.jsonl"
    command("watch", *inputs, "--once", "--flows", output, **options)
    return [json.loads(line) for line in output.read_text().splitlines()]


@pytest.mark.parametrize("index", [0, 2, 5])
def test_oversized_line_does_not_affect_other_lines(read, tmp_path, index):
    events = [eve(flow(at)) for at in range(5)]
    events.insert(index, events[0] | {"event_type": "alert", "payload": "A" * 1_100_000})
    records, ledger = read(lines(events))
    assert records.height == 5
    assert ledger.reasons["line is too long"].examples == [f"{tmp_path / 'log'}:{index + 1}"]
    if index == 0:
        assert len(run_watch(tmp_path, tmp_path / "log")) == 5
        (tmp_path / "flows.jsonl").unlink()
        assert len(run_watch(tmp_path, "-", input=lines(events).decode())) == 5


def test_rejected_file_does_not_abort_the_directory(read, tmp_path):
    files = {"a.log": lines([conn(flow(0)) | {"ts": "XXXXXXXXXX.XXXXXX"}])}
    records, ledger = read(saved(tmp_path, files | {"b.log": lines([conn(flow(0))])}))
    assert records.height == 1 and "a.log:1" in ledger.warnings[0]


def test_an_open_connection_is_reported_and_written_once(tmp_path):
    session = flow(0, HOST, PEER, 4444, duration=40_000.0, src_packets=900, src_bytes=90_000)
    files = {"conn.log": lines(map(conn, network(0)[:300]))}
    files["open_conn.log"] = lines(conn(session, share) for share in (4, 2))
    logs = saved(tmp_path / "logs", files)
    report = stoutflow.scan(logs)
    assert "long" in {e.signal for h in report.hosts if h.ip == HOST for e in h.evidence}
    assert report.input.joining.copies == 1
    saved(logs, {"conn.log": files["conn.log"] + lines([conn(session)])})
    assert [f["src_bytes"] for f in run_watch(tmp_path, logs) if f["dst_ip"] == PEER] == [90_000]


def test_duplicated_packets_cause_a_warning(read):
    rows = [flow(n, src_packets=n + 3, dst_packets=n // 2 + 1) for n in range(80)]
    doubled = [row | {key: 2 * row[key] for key in ("src_packets", "dst_packets")} for row in rows]
    assert not read(lines(map(conn, rows)))[1].warnings
    assert "every packet twice" in read(lines(map(conn, doubled)))[1].warnings[0]


@pytest.mark.parametrize(
    ("conn_range", "overlapping", "disjoint"),
    [
        ("14:13:21-15:00:00", "14:13:24-15:00:00", "15:00:00-16:00:00"),
        ("23:00:00-00:00:00", "23:20:07-00:00:01", "00:00:00-01:00:00"),
        ("2024-05-17-14-00-02", "2024-05-17-14-00-00", "2024-05-18-14-00-02"),
        ("20240517_14:00:03-15:00:00+0000", "20240517_14:00:00-15:00:00+0000", "20240517"),
    ],
)
def test_dns_logs_are_selected_by_overlapping_time_range(
    tmp_path, conn_range, overlapping, disjoint
):
    saved(tmp_path, {f"dns.{time_range}.log.gz": b"" for time_range in (overlapping, disjoint)})
    assert find_sibling_logs([tmp_path / f"conn.{conn_range}.log"]) == [
        tmp_path / f"dns.{overlapping}.log.gz"
    ]
