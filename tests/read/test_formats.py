import json
from datetime import UTC, datetime

import polars as pl
import pytest
from read.samples import EVE_ROW, NFDUMP_ROW, ZEEK_ROW, format_argus, format_json_lines, format_zeek

from stoutflow.flows.addresses import normalize_addresses
from stoutflow.flows.schema import ACK, FIN, FLOW_SCHEMA, OUTCOME, PSH, RST, SYN

START = datetime(2024, 3, 5, 10, 0, 0, 250000, tzinfo=UTC)
ESTABLISHED = SYN | ACK
SAME_FLOW = {
    "argus": format_argus({}),
    "argus epoch": format_argus({"start": "1709632800.25", "proto": "6", "dport": "0x01bb"}),
    "zeek": format_zeek({}),
    "zeek underscores": format_zeek({}).replace("id.", "id_"),
    "zeek json": format_json_lines(ZEEK_ROW),
    "zeek json underscores": format_json_lines(ZEEK_ROW).replace("id.", "id_"),
    "zeek json iso": format_json_lines(ZEEK_ROW | {"ts": "2024-03-05T10:00:00.250000Z"}),
    "zeek json milliseconds": format_json_lines(ZEEK_ROW | {"ts": 1709632800250}),
    "eve": format_json_lines(EVE_ROW),
    "nfdump lines": format_json_lines(NFDUMP_ROW),
    "nfdump array": json.dumps([NFDUMP_ROW], indent=1),
    "nfdump array on one line": json.dumps([NFDUMP_ROW]) + "\n",
}


@pytest.mark.parametrize("name", SAME_FLOW)
def test_all_formats_yield_the_same_flow(read, name):
    records, ledger = read(SAME_FLOW[name])
    flow = (
        START,
        1.5,
        "192.0.2.1",
        40000,
        "198.51.100.1",
        443,
        "tcp",
        1200,
        ESTABLISHED | PSH | FIN,
    )
    assert records.select(*records.columns[:7], "src_bytes", "src_flags").rows() == [flow]
    assert records["one_way"][0] == name.startswith("nfdump") != records["opened"][0]
    assert not ledger.skipped and not ledger.warnings


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"state": "S_RA"}, (SYN, RST | ACK, True)),
        ({"state": "PA_SPA"}, (PSH | ACK, ESTABLISHED | PSH, False)),
        ({"state": "ACC", "packets": "1", "bytes": "1200"}, (ESTABLISHED, 0, False)),
        ({"state": "CON", "dir": "<?>"}, (ACK, ACK, False)),
        ({"state": "REQ", "bytes": "1200"}, (SYN, 0, True)),
        (
            {"state": "RST", "packets": "2", "bytes": "1260"},
            (ESTABLISHED | RST, ESTABLISHED | RST, True),
        ),
        ({"state": "RST"}, (ESTABLISHED | RST, ESTABLISHED | RST, True)),
        ({"state": "CON", "proto": "udp"}, (None, None, False)),
    ],
)
def test_argus_flags(read, change, expected):
    assert (
        read(format_argus(change))[0].select("src_flags", "dst_flags", "opened").row(0) == expected
    )


def test_argus_protocols_and_labels(read):
    records, ledger = read(
        format_argus(
            {"proto": "icmp", "sport": "0x0103", "dport": "0x5e00", "label": "flow=From-Botnet-V1"},
            {
                "proto": "58",
                "src": "::1",
                "sport": "1",
                "dport": "4",
                "label": "flow=From-Normal-V1",
            },
            {"proto": "esp", "dport": "0xdeadbeef"},
            {"proto": "rtp"},
            {"proto": "arp"},
            {"proto": "2054"},
        )
    )
    assert records.select("proto", "src_port", "dst_port", "label").rows() == [
        ("icmp", 3, 1, "malicious"),
        ("icmp", 1, 4, "benign"),
        ("esp", None, None, None),
        ("udp", 40000, 443, None),
    ]
    assert ledger.skipped == 2 and not ledger.reasons["not IP"].damaged


def test_zeek_unset_values_and_icmp(read):
    records, _ = read(
        format_zeek(
            {"duration": "-", "orig_bytes": "-", "history": "-", "conn_state": "REJ"},
            {"duration": "-", "history": "^h", "orig_pkts": 0},
            {"proto": "icmp", "id.orig_p": 135, "id.resp_p": 136},
        )
    )
    assert records.select("duration", "dst_port", "src_flags", "dst_flags", "opened").rows() == [
        (0.0, 443, SYN, RST | ACK, True),
        (None, 443, 0, ESTABLISHED, False),
        (1.5, 0, None, None, False),
    ]


def test_concatenated_zeek_logs_follow_their_headers(read):
    dns = format_zeek({}, {}, row={"ts": 1, "id.orig_h": "192.0.2.1", "query": "example.org"})
    records, ledger = read(
        format_zeek({}) + dns + format_zeek({}, row=dict(reversed(ZEEK_ROW.items())))
    )
    assert records.rows() == [records.row(0)] * 2
    assert ledger.skipped == 2 and not ledger.reasons["another kind of Zeek log"].damaged


def test_eve_keeps_long_ids_and_reads_00_as_unknown(read):
    records, ledger = read(format_json_lines(EVE_ROW | {"event_type": "alert"}, EVE_ROW))
    assert records.select("origin_id", "dst_flags").rows() == [("1407376203543761123", None)]
    assert not ledger.reasons["not a flow event"].damaged


@pytest.mark.parametrize("port", ["771", "3.3"])
def test_nfdump_icmp(read, port):
    header = "firstSeen,duration,proto,srcAddr,srcPort,dstAddr,dstPort,packets,bytes,flows\n"
    records, _ = read(f"{header}2024-03-05 10:00:00.250,0,1,192.0.2.1,0,192.0.2.2,{port},1,56,1\n")
    assert records.select("proto", "src_port", "dst_port").row(0) == ("icmp", 3, 3)


def test_nfdump_chosen_columns(read):
    header = "firstSeen,duration,proto,srcAddr,srcPort,dstAddr,dstPort,inPackets,inBytes"
    row = "2024-03-05 10:00:00.250,0,1,192.0.2.1,0,192.0.2.2,0,1,56"
    records, _ = read(
        f"{header},outPackets,outBytes,srcTos,icmpTYpe,icmpCode\n{row},2,99,16,13,1\n"
    )
    columns = ("dst_packets", "dst_bytes", "src_tos", "src_port", "dst_port")
    assert records.select(columns).row(0) == (2, 99, 16, 13, 1)


def test_nfdump_csv_nat_is_reversed(read):
    header = "firstSeen,duration,proto,srcAddr,srcPort,dstAddr,dstPort,packets,bytes"
    row = "2024-03-05 10:00:00.250,0,6,192.0.2.1,40000,203.0.113.9,2222,1,56"
    records, _ = read(
        f"{header},srcXIP,dstXIP,srcXPort,dstXPort\n{row},192.0.2.1,10.0.0.5,40000,22\n"
    )
    assert records.select("dst_ip", "dst_port").row(0) == ("10.0.0.5", 22)


def test_nfdump_does_not_pad_the_milliseconds_of_an_event(read):
    event = {"event": "DELETE", "t_event": "2024-03-05T10:00:01.5"}
    records, _ = read(
        format_json_lines(NFDUMP_ROW | event, NFDUMP_ROW | event | {"t_event": "<unknown>.0"})
    )
    assert records["duration"].to_list() == [0.755, 0.0]


@pytest.mark.parametrize(
    ("flags", "factor", "count", "rate"),
    [
        ({"sampled": 1}, 100, 3, 100),
        ({"sampled": 0}, 100, 30, None),
        ({}, 100, 30, 100),
        ({}, 100, 3, None),
        ({}, 2, 30, None),
    ],
)
def test_nfdump_sampling_rate_is_inferred_from_counts(read, flags, factor, count, rate):
    sizes = [
        {"in_packets": factor * (1 + n % 3), "in_bytes": factor * (99 + n)} for n in range(count)
    ]
    rows = [NFDUMP_ROW | flags | size | {"ip4_router": "10.0.0.1"} for size in sizes]
    records, _ = read(format_json_lines(*rows, NFDUMP_ROW | {"ip4_router": "10.0.0.2"}))
    assert records["sampling"].to_list() == [rate] * count + [None]
    assert records["src_packets"][0] == factor


def test_protocol_variants_are_normalized_or_skipped(read):
    rare = {"proto": "unknown_transport", "id.orig_p": 0, "id.resp_p": 0}
    variants = ["tcp.", "TCP (6)", "6 - tcp", "TCP/IP", "udp4", "tpc"]
    records, ledger = read(format_zeek(*({"proto": text} for text in variants), rare))
    expected = [("tcp", 443)] * 4 + [("udp", 443), ("unknown_transport", None)]
    assert records.select("proto", "dst_port").rows() == expected
    assert ledger.reasons["bad protocol"].count == 1


def test_zeek_multi_flag_packet_has_syn(read):
    assert read(format_zeek({"history": "Qr"}))[0].select("src_flags", "dst_flags").row(0) == (
        SYN,
        RST,
    )


@pytest.mark.parametrize("kind", ["csv", "ndjson", "parquet"])
def test_native_output_round_trips(read, tmp_path, kind):
    flows = read(format_argus({"label": '=A1,"b"'}, {"label": "'x", "proto": "gre", "dur": ""}))[0]
    flows = flows.select(*FLOW_SCHEMA).with_columns(outcome=pl.lit("closed", OUTCOME))
    written = flows.with_columns(score=0.5)
    if kind == "csv":
        written = written.with_columns(pl.col(pl.String).str.replace(r"^([-=+@'])", "'$1"))
    getattr(written, f"write_{kind}")(tmp_path / "flows")
    assert read(tmp_path / "flows")[0].select(*FLOW_SCHEMA).equals(flows)


def test_time_zone_applies_only_to_naive_times_and_drops_no_rows(read):
    times = ["2024/01/05 10:00:00", "2024/03/31 02:30:00", "2024/10/27 02:30:00"]
    log = format_argus(*({"start": time} for time in [*times, "2024-01-05T10:00:00Z"]))
    records, ledger = read(log, tz="Europe/Prague")
    assert records["start"].dt.strftime("%H:%M").to_list() == ["09:00", "01:30", "00:30", "10:00"]
    assert "repeats or skips" in ledger.warnings[0]


def test_addresses_are_normalized():
    cases = {
        "192.0.2.1": "192.0.2.1",
        " 192.0.2.1 ": "192.0.2.1",
        "2001:0DB8:0000:0000:0000:0000:0000:0001": "2001:db8::1",
        "::ffff:192.0.2.1": "192.0.2.1",
        "fe80::1%eth0": "fe80::1",
    } | dict.fromkeys(["192.0.2.256", "192.0.02.1", "19202001", "02:00:00:00:00:01", None])
    texts = pl.Series(list(cases))
    assert normalize_addresses(texts).to_list() == list(cases.values())
    assert texts.to_list() == list(cases)
